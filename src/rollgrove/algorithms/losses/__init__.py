"""The built-in policy losses, one in each file. CONTRIBUTING.md shows how to add one."""
