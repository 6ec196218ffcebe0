"""`rollgrove plan --hardware`: the plan of a run on target hardware, which is not this machine's.

The memory estimate and the budgets come from the same code as those of a real run.
"""
