# GRPO on GSM8K's word problems with Qwen2.5-0.5B-Instruct. Needs a GPU.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: openai/gsm8k:main:train
  eval: openai/gsm8k:main:test
  prompt_template: "{prompt}\n\nWork it out step by step, and end with a line of the form: #### number"
  max_prompt_tokens: 512
reward:
  functions: [gsm8k]
rollout:
  samples_per_prompt: 8
  max_new_tokens: 512
train:
  epochs: 2
  prompts_per_step: 64
  prompts_per_update: 16
  lr: 1.0e-6
eval:
  every: 20
