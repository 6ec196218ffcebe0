"""The learner (verl's actor worker): it trains the policy on `TrainSample`s, in one process or sharded across ranks."""
