# The built-in catalogue, in the form of a user's catalogue file.

# Reasoning benchmarks, under the names that open-r1's recipes use. They sample long answers, as reasoning models need.
math_500: &reasoning
  harness: lighteval
  tasks: [math_500]
  backend: auto
  generation: {max_new_tokens: 32768, temperature: 0.6, top_p: 0.95}
aime24: {<<: *reasoning, tasks: [aime24]}
aime25: {<<: *reasoning, tasks: [aime25]}
gpqa: {<<: *reasoning, tasks: ["gpqa:diamond"]}
lcb: {<<: *reasoning, tasks: ["lcb:codegeneration"]}
lcb_v4: {<<: *reasoning, tasks: ["lcb:codegeneration_v4"]}

gsm8k: {harness: lm-eval, tasks: [gsm8k], num_fewshot: 5, generation: {max_new_tokens: 1024}}
ifeval: {harness: lm-eval, tasks: [ifeval]}

# These compare the likelihoods of given answers, so they use no chat template or system prompt.
mmlu: &likelihood {harness: lm-eval, tasks: [mmlu], num_fewshot: 5, chat_template: false, system_prompt: ""}
arc_challenge: {<<: *likelihood, tasks: [arc_challenge], num_fewshot: 25}
hellaswag: {<<: *likelihood, tasks: [hellaswag], num_fewshot: 10}
