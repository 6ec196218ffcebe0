"""Running scripts and programs that were written for verl and TRL, by translating their settings into a Config."""
