"""Pure functions of the config: the counts of a run, the devices of its workers, and its memory settings."""
