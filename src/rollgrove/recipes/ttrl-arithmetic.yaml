# TTRL: a 135M model learns 64 sums and products from its own votes, with no labels. A few minutes on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:arithmetic/test  # test-time training: the model trains on the test questions, without their answers
  eval: builtin:arithmetic/test
reward:
  functions:
    - function: last_number
      kwargs: {require_stop: true}  # a completion that reaches the length limit has no vote, and scores 0
ttrl:
  votes_per_prompt: 16
rollout:
  samples_per_prompt: 8
  max_new_tokens: 16
train:
  epochs: 2
  prompts_per_step: 8
  lr: 5.0e-6  # at four times this learning rate, the majority vote can collapse onto wrong answers
eval:
  every: 0
  samples_per_prompt: 4
  temperature: 1.0
checkpoint:
  every: 0
