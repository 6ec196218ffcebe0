# TTRL on MATH-500 with Qwen2.5-Math-1.5B, in the settings of the TTRL paper's launch script. Needs a GPU.
model:
  path: Qwen/Qwen2.5-Math-1.5B
data:
  train: HuggingFaceH4/MATH-500:test  # or TTRL's own file: data.train=MATH-TTT.json data.eval=MATH-TTT.json
  eval: HuggingFaceH4/MATH-500:test
  max_prompt_tokens: 1024
reward:
  functions: [math]
ttrl:
  votes_per_prompt: 64
rollout:
  samples_per_prompt: 32
  max_new_tokens: 3072
  temperature: 1.0
algorithm:
  kl_coef: 0.001
train:
  epochs: 10
  prompts_per_step: 32
  prompts_per_update: 1
  lr: 5.0e-7
  schedule: cosine
  warmup_steps: 4
  weight_decay: 0.01
eval:
  every: 10  # the script evaluates every second step, which takes twice as many samples as training
  samples_per_prompt: 16
  temperature: 0.6
  top_p: 0.95
