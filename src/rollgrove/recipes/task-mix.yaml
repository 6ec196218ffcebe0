# A 135M model learns two tasks at once: arithmetic, and JSON that fits a schema. A few minutes on a laptop's CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
tasks:
  - name: maths
    weight: 0.7  # its share of the prompts
    data: {train: builtin:arithmetic/train, eval: builtin:arithmetic/test}
    reward:
      functions: [{function: last_number, kwargs: {require_stop: true}}]
    rollout: {max_new_tokens: 16}
  - name: json
    weight: 0.3
    data: {train: builtin:json/train, eval: builtin:json/test}
    reward: {functions: [json_schema]}
    rollout: {max_new_tokens: 28}
rollout:
  samples_per_prompt: 8
train:
  steps: 25
  prompts_per_step: 10
  lr: 2.0e-5
  schedule: linear
eval:
  every: 0
  samples_per_prompt: 4
  temperature: 1.0
checkpoint:
  every: 0
