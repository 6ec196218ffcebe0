# GRPO teaches a 135M model, inside an agent, to use a calculator for large sums. It follows calculator-sft:
#   rollgrove train calculator-sft output=sft
#   rollgrove train calculator-agent --from sft output=agent
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: builtin:large-sums/train
  eval: builtin:large-sums/test
episode:
  agent: rollgrove.episodes.agents.example:solve  # or your own, such as agent.py:run
  max_turns: 3
  max_context_tokens: 384
reward:
  functions:  # the agent returns its final text, and this scores it
    - function: last_number
      kwargs: {require_stop: true}
rollout:
  samples_per_prompt: 8
  max_new_tokens: 80
train:
  steps: 8
  prompts_per_step: 4
  lr: 2.0e-5
  schedule: linear
eval:
  every: 0
  samples_per_prompt: 2
  temperature: 1.0
checkpoint:
  every: 0
