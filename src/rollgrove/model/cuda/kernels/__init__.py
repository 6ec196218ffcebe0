"""Triton kernels. Each public function has a torch version in `model/cuda/reference.py`, which documents both.

Only `model/cuda/operators.py` imports these modules, and only where Triton is installed. All kernels compute in fp32,
whatever the type of their inputs.
"""
