# Three turns with an environment: a 135M model learns to keep a running total. A few minutes on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:running-total/train
  eval: builtin:running-total/test
episode:
  environment: RunningTotal  # or file.py:YourClass. The environment also provides the reward
  max_turns: 3
  max_turn_tokens: 16
rollout:
  samples_per_prompt: 8
  max_new_tokens: 96  # for the whole episode, the environment's messages included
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
