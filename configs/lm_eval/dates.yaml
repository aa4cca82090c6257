# An lm-eval task: rewrite a date as YYYYMMDD. The data's path is relative to the repository's root.
task: dates
dataset_path: json
dataset_kwargs:
  data_files:
    train: recipes/data/dates/train.jsonl
    test: recipes/data/dates/test.jsonl
test_split: test
fewshot_split: train
output_type: generate_until
doc_to_text: "{{prompt[0].content}}"
doc_to_target: "{{completion[0].content}}"
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 10
  do_sample: false
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
metadata:
  version: 1
