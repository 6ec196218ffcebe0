"""An OpenAI-compatible HTTP endpoint. Training offers it to agents, and `rollgrove serve` to any client."""
