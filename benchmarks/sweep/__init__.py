"""The parts of `model_sweep.py`."""
