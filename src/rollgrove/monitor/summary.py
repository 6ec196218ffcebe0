"""The totals of a run, for summary.json."""

from collections.abc import Mapping, Sequence
from typing import Any


def summarise_run(history: Sequence[Mapping[str, Any]], steps: int, stop_reason: str) -> dict[str, Any]:
    def total(*keys: str) -> Any:
        return sum(record.get(key) or 0 for record in history for key in keys)

    def at(step: int, key: str) -> Any:
        return next((record.get(key) for record in history if record["step"] == step), None)

    return {
        "steps": steps,
        "stop_reason": stop_reason,
        "prompt_visits": total("prompts"),
        "samples": total("samples/generated"),
        "tokens_generated": total("tokens/generated"),
        "tokens_trained": total("tokens/trained"),
        "updates": total("updates/applied"),
        "failed_rewards": total("reward/failed"),
        "seconds": total("time/step", "time/eval"),
        "train_reward_before": at(1, "reward/mean"),
        "train_reward_after": at(steps, "reward/mean"),
        "eval_reward_before": at(0, "eval/reward")
        if at(steps, "eval/test_id") in (None, at(0, "eval/test_id"))
        else None,
        "eval_reward_after": at(steps, "eval/reward"),
    }
