"""The gated delta rule through the Triton kernels of `fla-core` (flash-linear-attention), an optional package."""

from importlib.util import find_spec

from torch import Tensor

from rollgrove.model.hardware import Hardware
from rollgrove.model.recurrent.interface import DeltaInputs
from rollgrove.model.recurrent.packing import Packing


def fla_unavailable_reason(hardware: Hardware) -> str | None:
    if hardware.precision != "bf16":
        return "fla-core's kernels don't compute in full fp32"
    if find_spec("fla") is None:
        return "fla-core is not installed. For faster kernels, run: pip install 'rollgrove[fla]'"
    return None


def fla_scan(inputs: DeltaInputs, initial: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    """The `DeltaScan` as one call of fla's variable-length kernel."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    query, key, value, log_decay, beta = (tensor.unsqueeze(0) for tensor in inputs)
    boundaries, boundaries_on_host = packing.boundaries
    output, final = chunk_gated_delta_rule(
        q=query,
        k=key,
        v=value,
        g=log_decay,
        beta=beta,
        scale=1.0,
        initial_state=initial,
        output_final_state=True,
        cu_seqlens=boundaries,
        cu_seqlens_cpu=boundaries_on_host,
    )
    return output.squeeze(0), final
