"""Running the stock recurrent layers as the reference with which the capability probe compares ours."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedConfig

from rollgrove.model.recurrent.sizes import recurrent_layer_type

_TRITON_PRECISION = "TRITON_F32_DEFAULT"


@contextmanager
def running_as_reference(model_config: PreTrainedConfig) -> Iterator[None]:
    """Make a hybrid model's stock layers exact and quiet. Other models are not affected.

    On a GPU, those layers use `fla-core` if it is installed. Triton compiles its fp32 kernels with TF32 by default,
    whose rounding would look like a wrong result. Without the package, `transformers` warns that the layers are slow,
    which would mislead, since the run uses our own.
    """
    if recurrent_layer_type(model_config) is None:
        yield
        return
    kernel_logger = logging.getLogger("transformers.integrations.hub_kernels")
    level = kernel_logger.level
    precision = os.environ.get(_TRITON_PRECISION)
    kernel_logger.setLevel(logging.ERROR)
    os.environ[_TRITON_PRECISION] = "ieee"
    try:
        yield
    finally:
        kernel_logger.setLevel(level)
        del os.environ[_TRITON_PRECISION]
        if precision is not None:
            os.environ[_TRITON_PRECISION] = precision
