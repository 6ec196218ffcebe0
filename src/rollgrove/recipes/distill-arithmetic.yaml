# On-policy distillation: a 135M model learns sums and products from a 360M teacher, with no training on rewards.
# Train the teacher first:
#   rollgrove train arithmetic model.path=HuggingFaceTB/SmolLM2-360M-Instruct output=runs/teacher
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  path: runs/teacher/model  # or any model with the student's vocabulary
algorithm:
  name: distill
data:
  train: builtin:arithmetic/train
  eval: builtin:arithmetic/test
reward:  # only measured: distill does not train on it
  functions:
    - function: last_number
      kwargs: {require_stop: true}
rollout:
  samples_per_prompt: 4
  max_new_tokens: 16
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
