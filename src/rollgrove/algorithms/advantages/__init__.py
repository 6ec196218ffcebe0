"""The built-in advantage estimators. `common.py` has the formulas that several of them use."""
