"""Front ends that run scripts and programs written for verl and TRL, by translating their settings into a Config."""
