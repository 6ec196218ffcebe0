# A curriculum finds the few sums that a 135M model can't answer yet. A few minutes on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:mostly-solved/train  # 29 prompts that are easy for this model, and 3 that are hard
  eval: builtin:mostly-solved/test  # other prompts of the hard kind
reward:
  functions:
    - function: last_number
      kwargs: {require_stop: true}  # a completion that reaches the length limit scores 0
curriculum:
  max_pass_rate: 0.8  # a prompt with a higher pass rate is seldom drawn:
  revisit_every: 20  # in one of this many passes over the data
rollout:
  samples_per_prompt: 8
  max_new_tokens: 16
train:
  steps: 30
  prompts_per_step: 4
  lr: 2.5e-6
eval:
  every: 0
  samples_per_prompt: 2
  temperature: 1.0
checkpoint:
  every: 0
