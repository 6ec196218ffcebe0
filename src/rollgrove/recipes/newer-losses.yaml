# DPPO's loss and GDPO's advantage teach a 135M model right and short answers. A few minutes on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:arithmetic/train
  eval: builtin:arithmetic/test
algorithm:
  name: dppo  # or sapo
  advantage: gdpo  # normalizes each reward on its own, so that the weights below set their influence
reward:
  functions:
    - function: last_number
      kwargs: {require_stop: true}
    - function: overlong  # a penalty for each token after the eighth
      kwargs: {buffer: 8}
      weight: 0.2
rollout:
  samples_per_prompt: 8
  max_new_tokens: 16
train:
  steps: 20
  prompts_per_step: 8
  prompts_per_update: 4  # with one update a step, every probability ratio is 1, and these losses are all the same
  lr: 1.0e-5
  schedule: linear
eval:
  every: 0
  samples_per_prompt: 4
  temperature: 1.0
checkpoint:
  every: 0
