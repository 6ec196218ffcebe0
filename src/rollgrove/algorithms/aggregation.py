"""Loss aggregation: how the per-token losses of one optimizer update are summed (`loss_agg_mode` in verl)."""

from collections.abc import Sequence

from rollgrove.config.algorithm import Aggregation


def token_weights(aggregation: Aggregation, lengths: Sequence[int], max_length: int) -> list[float]:
    """Return, for each sample, the weight that each of its tokens has in the update's loss.

    `lengths` has the number of trained tokens of every sample in the update. The weights are fixed before the update is
    split into micro-batches, so the gradients of the micro-batches simply add up.
    """
    num_samples = len(lengths)
    divisors = {
        "token-mean": [sum(lengths)] * num_samples,
        "token-sum": [1] * num_samples,
        "seq-mean-token-mean": [num_samples * length for length in lengths],
        "seq-mean-token-sum": [num_samples] * num_samples,
        "seq-mean-token-sum-norm": [num_samples * max_length] * num_samples,
    }
    return [1 / divisor for divisor in divisors[aggregation]]
