"""Grouped matrix products: the rows are sorted by expert, and each expert's rows meet that expert's matrix.

A row is one token in one of its experts. `ends` is [experts], in int32: the index just past each expert's rows.

The functions here loop over the experts, so they read `ends` on the host. They serve a CPU, and they define what the
GPU's kernels in `model/cuda/kernels/grouped_matmul.py` compute.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


def grouped_matmul(inputs: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Return [rows, out] for `inputs` [rows, in] and `matrices` [experts, out, in], in the dtype of `inputs`."""
    outputs = inputs.new_empty(len(inputs), matrices.shape[1])
    for expert, rows in _rows_by_expert(ends):
        torch.mm(inputs[rows], matrices[expert].to(inputs.dtype).T, out=outputs[rows])
    return outputs


def add_grouped_gradient(total: Tensor, grad: Tensor, inputs: Tensor, ends: Tensor) -> None:
    """Add the gradient of the matrices to `total` [experts, out, in]. `grad` [rows, out] is that of the outputs."""
    for expert, rows in _rows_by_expert(ends):
        total[expert].addmm_(grad[rows].T.to(total.dtype), inputs[rows].to(total.dtype))


def _rows_by_expert(ends: Tensor) -> Iterator[tuple[int, slice]]:
    for expert, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
        if stop > start:
            yield expert, slice(start, stop)


class GroupedProducts(NamedTuple):
    """An implementation of the two products."""

    matmul: Callable[[Tensor, Tensor, Tensor], Tensor] = grouped_matmul
    add_gradient: Callable[[Tensor, Tensor, Tensor, Tensor], None] = add_grouped_gradient
