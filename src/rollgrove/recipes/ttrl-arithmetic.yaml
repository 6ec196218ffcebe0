# TTRL: a 135M model learns 64 sums and products from its own votes, with no labels. A few minutes on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:arithmetic/test  # test-time training: the questions to be answered are the ones trained on
  eval: builtin:arithmetic/test
reward:
  functions:
    - function: last_number
      kwargs: {require_stop: true}  # a reply that runs into the length limit has no vote, and scores 0
ttrl:
  votes_per_prompt: 16
rollout:
  samples_per_prompt: 8
  max_new_tokens: 16
train:
  epochs: 2
  prompts_per_step: 8
  lr: 5.0e-6  # four times this can collapse into agreeing on wrong answers
eval:
  every: 0
  samples_per_prompt: 4
  temperature: 1.0
checkpoint:
  every: 0
