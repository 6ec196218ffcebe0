"""The totals of a run, for summary.json."""

from collections.abc import Mapping, Sequence
from typing import Any


def summarise_run(history: Sequence[Mapping[str, Any]], steps: int, stop_reason: str) -> dict[str, Any]:
    """Return the content of summary.json. `history` is the run's metrics records, and `steps` is its last step."""

    def total(*keys: str) -> Any:
        return sum(record.get(key) or 0 for record in history for key in keys)

    def metric_at(step: int, key: str) -> Any:
        return next((record.get(key) for record in history if record["step"] == step), None)

    # If the eval data or settings changed on a resume, the first score can't be compared with the last one.
    eval_reward_before = None
    if metric_at(steps, "eval/test_id") in (None, metric_at(0, "eval/test_id")):
        eval_reward_before = metric_at(0, "eval/reward")

    return {
        "steps": steps,
        "stop_reason": stop_reason,
        "prompt_visits": total("prompts"),  # the uses of prompts in training: a prompt counts once per epoch
        "samples": total("samples/generated"),
        "tokens_generated": total("tokens/generated"),
        "tokens_trained": total("tokens/trained"),
        "updates": total("updates/applied"),
        "failed_rewards": total("reward/failed"),
        "seconds": total("time/step", "time/eval"),
        "train_reward_before": metric_at(1, "reward/mean"),
        "train_reward_after": metric_at(steps, "reward/mean"),
        "eval_reward_before": eval_reward_before,
        "eval_reward_after": metric_at(steps, "eval/reward"),
    }
