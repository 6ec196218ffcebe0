# Supervised fine-tuning (SFT) teaches a 135M model to answer sums and products. A few minutes on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:arithmetic-sft/train  # or your own file, with a prompt and a completion, or messages, in each row
  eval: builtin:arithmetic-sft/test
algorithm:
  name: sft
reward:  # optional: rewards only score the evaluations
  functions:
    - function: last_number
      kwargs: {require_stop: true}
rollout:
  max_new_tokens: 16
train:
  steps: 20
  prompts_per_step: 16
  lr: 5.0e-5
  schedule: linear
eval:
  every: 0
  samples_per_prompt: 4
  temperature: 1.0
checkpoint:
  every: 0
