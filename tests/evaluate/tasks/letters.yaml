# Perplexity moves with every weight and every token of the prompt, even for a model that has learnt nothing.
task: letters
dataset_path: tasks/letters
test_split: test
output_type: loglikelihood
doc_to_text: "{{question}}"
doc_to_target: " {{answer}}"
metric_list:
  - metric: perplexity
