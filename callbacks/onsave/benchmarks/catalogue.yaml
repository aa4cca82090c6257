# The built-in catalogue, in the form of a user's catalogue file.

# Reasoning benchmarks, under the names that open-r1's recipes use. They sample long answers, as reasoning models need.
# The numbers of samples are open-r1's: with fewer, the noise between checkpoints is larger than their differences.
math_500: &reasoning
  harness: lighteval
  tasks: [math_500]
  backend: auto
  samples: 4
  generation: {max_new_tokens: 32768, temperature: 0.6, top_p: 0.95}
aime24: {<<: *reasoning, tasks: [aime24], samples: 64}
aime25: {<<: *reasoning, tasks: [aime25], samples: 64}
gpqa: {<<: *reasoning, tasks: ["gpqa:diamond"], samples: 8}
lcb: {<<: *reasoning, tasks: ["lcb:codegeneration"], samples: 16}
lcb_v4: {<<: *reasoning, tasks: ["lcb:codegeneration_v4"], samples: 16}

gsm8k: {harness: lm-eval, tasks: [gsm8k], backend: auto, num_fewshot: 5, generation: {max_new_tokens: 1024}}
ifeval: {harness: lm-eval, tasks: [ifeval], backend: auto}

# These compare the likelihoods of given answers, so they use no chat template or system prompt.
mmlu: &likelihood
  harness: lm-eval
  tasks: [mmlu]
  backend: auto
  num_fewshot: 5
  chat_template: false
  system_prompt: ""
arc_challenge: {<<: *likelihood, tasks: [arc_challenge], num_fewshot: 25}
hellaswag: {<<: *likelihood, tasks: [hellaswag], num_fewshot: 10}
