version: 1
output: /tmp/rollgrove-8d2ihykq/async
seed: 0
model:
  path: /tmp/rollgrove-8d2ihykq/start
  lora: null
  overrides: {}
  trust_remote_code: false
  device: cpu
  precision: auto
data:
  train:
  - /tmp/rollgrove-8d2ihykq/train.jsonl
  eval:
  - /tmp/rollgrove-8d2ihykq/held-out.jsonl
  prompt_column: null
  answer_column: null
  prompt_template: null
  system_prompt: null
  chat_template: true
  chat_template_kwargs: {}
  max_prompt_tokens: 1024
  overlong: drop
  shuffle: true
  drop_last: false
reward:
  functions:
  - function: /tmp/rollgrove-8d2ihykq/rewards.py:digits
    kwargs: {}
    weight: 1.0
    name: null
    concurrency: null
    arguments: {}
  timeout_s: 30.0
  workers: 0
  max_failure_rate: 0.25
rollout:
  samples_per_prompt: 4
  max_new_tokens: 4
  temperature: 1.0
  top_p: 1.0
  top_k: null
  stop: []
  cache_tokens: null
  max_staleness: 2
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
critic:
  lr: 1.0e-05
  clip: 0.5
  warmup_steps: 0
ttrl: null
train:
  epochs: null
  steps: 4
  prompts_per_step: 2
  prompts_per_update: null
  passes: 1
  lr: 0.01
  schedule: constant
  schedule_by: step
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
  every: 2
  at_start: true
  samples_per_prompt: 2
  temperature: 1.0
  top_p: 1.0
  top_k: null
checkpoint:
  every: 10
  minutes: 30.0
  keep: 2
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
