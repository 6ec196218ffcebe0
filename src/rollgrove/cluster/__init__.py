"""The learner's ranks and the samplers as Ray actors. A run of one process never imports Ray."""
