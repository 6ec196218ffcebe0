"""Running launch scripts of verl and TTRL on rollgrove. docs/verl.md is the manual.

`script.py` runs the script in bash, where `shim.py` intercepts each call of verl's trainer. `command.py` handles that
call: `translate.py` turns verl's settings into rollgrove's, and then it trains, makes a dry run (`--plan`) or
prints the config.
"""
