"""The built-in rewards. `rollgrove.rewards` exports them under their config names."""
