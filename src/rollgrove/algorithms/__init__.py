"""The mathematics of training: advantage estimators and losses, as small pure functions in a registry."""
