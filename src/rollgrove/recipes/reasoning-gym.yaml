# GRPO on a generated task from reasoning-gym (an extra). A few minutes on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  # Sums and differences of two small numbers. data.eval takes the test split, which shares no question with data.train.
  train: reasoning-gym:chain_sum:size=160:max_terms=2:max_digits=2
  eval: reasoning-gym:chain_sum:size=64:max_terms=2:max_digits=2
  chat_template: false  # each question ends in "=", and this small model does best if it simply continues the line
reward:
  functions: [reasoning_gym]  # the task's own grader
rollout:
  samples_per_prompt: 8
  max_new_tokens: 6
  stop: ["\n"]
train:
  steps: 20
  prompts_per_step: 8
  lr: 2.0e-5
  schedule: linear
eval:
  every: 0
  samples_per_prompt: 4
  temperature: 1.0
checkpoint:
  every: 0
