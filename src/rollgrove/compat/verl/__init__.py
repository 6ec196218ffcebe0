"""The front end that runs launch scripts of verl and TTRL. docs/verl.md is its manual.

`script.py` runs the script in bash, where `shim.py` intercepts each call of verl's trainer. `command.py` handles that
call: `translate.py` turns verl's settings into rollgrove's, and the result is trained, planned or printed.
"""
