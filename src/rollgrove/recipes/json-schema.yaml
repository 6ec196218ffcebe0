# A 135M model learns to write JSON that fits each row's schema. A few minutes on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:json/train  # or your own file, with a prompt and a schema in each row
  eval: builtin:json/test
reward:
  functions:
    - json_schema  # the response must be JSON alone, which may be in a code fence
rollout:
  samples_per_prompt: 8
  max_new_tokens: 28
train:
  steps: 15
  prompts_per_step: 4
  lr: 2.0e-5
  schedule: linear
eval:
  every: 0
  samples_per_prompt: 2
  temperature: 1.0
checkpoint:
  every: 0
