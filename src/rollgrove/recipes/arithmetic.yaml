# GRPO teaches a 135M model to answer sums and products. A few minutes on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:arithmetic/train  # or your own file, with a prompt and an answer in each row
  eval: builtin:arithmetic/test
reward:
  functions:
    - function: last_number
      kwargs: {require_stop: true}  # a completion that reaches the length limit scores 0
rollout:
  samples_per_prompt: 8
  max_new_tokens: 16
train:
  steps: 30
  prompts_per_step: 8
  lr: 2.0e-5
  schedule: linear
eval:
  every: 0
  samples_per_prompt: 4
  temperature: 1.0
checkpoint:
  every: 0
