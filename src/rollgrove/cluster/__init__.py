"""Running the learner's ranks and the rollout workers as Ray actors. A single-process run never imports Ray."""
