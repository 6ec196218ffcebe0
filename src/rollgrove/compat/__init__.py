"""Front ends for other trainers' scripts and programs. They only translate to a Config."""
