# A short SFT shows a 135M model how to call a calculator. It is the first stage of calculator-agent.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:calculator-sft/train  # small sums, of which a third are worked out with the calculator
algorithm:
  name: sft
train:
  steps: 20
  prompts_per_step: 12
  lr: 1.0e-4
  schedule: linear
checkpoint:
  every: 0
