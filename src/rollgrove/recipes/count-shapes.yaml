# GRPO teaches SmolVLM to count the shapes in a picture. About ten minutes on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  # One tile of 256 pixels, which is 16 tokens. By default SmolVLM makes 17 tiles of 512 pixels, or 1,088 tokens.
  processor_kwargs:
    do_image_splitting: false
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
data:
  train: builtin:shapes/train  # or your own file, with a prompt, an image and an answer in each row
  eval: builtin:shapes/test
reward:
  functions: [last_number]
rollout:
  samples_per_prompt: 8
  max_new_tokens: 4
train:
  steps: 80
  prompts_per_step: 12
  lr: 2.0e-5
  schedule: linear
eval:
  every: 0
checkpoint:
  every: 0
