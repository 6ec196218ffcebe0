"""The entry point of `python -m rollgrove`."""

from rollgrove.cli import main

main()
