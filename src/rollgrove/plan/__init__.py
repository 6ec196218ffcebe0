"""Pure functions of the config: the counts of a run, where its workers go, and its memory budgets."""
