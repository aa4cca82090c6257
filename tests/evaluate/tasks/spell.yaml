# Its score is a checksum of the answers, so that any change to model or prompt shows.
task: spell
dataset_path: tasks/letters
test_split: test
output_type: generate_until
doc_to_text: "{{question}}"
doc_to_target: "{{answer}}"
generation_kwargs: {until: [], max_gen_toks: 6, do_sample: false}
process_results: !function spell.checksum
metric_list:
  - {metric: checksum, aggregation: mean, higher_is_better: true}
