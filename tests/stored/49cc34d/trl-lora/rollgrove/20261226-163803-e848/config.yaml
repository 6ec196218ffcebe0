version: 1
output: /tmp/rollgrove-8d2ihykq/trl-lora/rollgrove/20261226-163803-e848
seed: 42
model:
  path: <python>
  lora:
    rank: null
    alpha: null
    targets: null
    adapter: /tmp/rollgrove-8d2ihykq/trl-lora/rollgrove/20261226-163803-e848-starting-adapter
    quantize: false
    merge: false
  overrides: {}
  trust_remote_code: false
  device: cpu
  precision: fp32
data:
  train:
  - <python>
  eval: null
  prompt_column: prompt
  answer_column: null
  prompt_template: null
  system_prompt: null
  chat_template: false
  chat_template_kwargs: {}
  max_prompt_tokens: 1000000000
  overlong: cut_left
  shuffle: true
  drop_last: true
reward:
  functions:
  - function: <python>:count_digits
    kwargs: {}
    weight: 1.0
    name: count_digits
    concurrency: null
    arguments: {}
  timeout_s: 3600.0
  workers: 0
  max_failure_rate: 0.0
rollout:
  samples_per_prompt: 4
  max_new_tokens: 4
  temperature: 1.0
  top_p: 1.0
  top_k: null
  stop: []
  cache_tokens: null
  max_staleness: 0
  engine: builtin
  workers: 0
episode:
  tools: []
  environment: null
  max_turns: 8
  max_turn_tokens: null
  max_observation_tokens: 256
  timeout_s: 30.0
  concurrency: 512
algorithm:
  name: grpo
  advantage_eps: 0.0001
  kl_coef: 0.1
  kl_estimator: k3_weighted
  importance: none
critic:
  lr: 1.0e-05
  clip: 0.5
  warmup_steps: 0
ttrl: null
train:
  epochs: null
  steps: 4
  prompts_per_step: 2
  prompts_per_update: 2
  passes: 1
  lr: 0.01
  schedule: linear
  schedule_by: update
  warmup_steps: 0
  min_lr_ratio: 0.0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  max_logprob_gap: null
  micro_batch_tokens: null
  activation_checkpointing: null
  reuse_tokens: null
  offload: null
  workers: 1
eval:
  every: 10
  at_start: true
  samples_per_prompt: 1
  temperature: 0.0
  top_p: 1.0
  top_k: null
checkpoint:
  every: 0
  minutes: null
  keep: 1
log:
  rollout_mb: 4.0
  trackers: []
  project: null
  name: null
cluster:
  address: null
  timeout_s: 300.0
  max_restarts: 3
vllm:
  urls: []
  python: null
  tensor_parallel: 1
  args: []
