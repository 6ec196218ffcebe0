"""The table of scores that `rollgrove eval` prints."""

from collections.abc import Mapping
from typing import Any

from rollgrove.utils.text import excerpt, pluralize

_MAX_LABEL_CHARACTERS = 60


def describe_scores(scores: Mapping[str, Any]) -> str:
    """Return a table with one row for all prompts, and one for each eval set and each data source."""
    # The scores of a subset have a prefix, such as `source/gsm8k/`. Keys under `parts/` are not subsets: they
    # hold the scores of single reward functions.
    prefixes = [
        key.removesuffix("prompts") for key in scores if key.endswith("/prompts") and not key.startswith("parts/")
    ]
    at_k_names = [name for name in scores if name.startswith(("pass@", "maj@"))]

    def number(key: str) -> str:
        return "-" if scores.get(key) is None else f"{scores[key]:.3f}"

    rows = [["", "prompts", "reward", *at_k_names]]
    for prefix in ["", *prefixes]:
        label = prefix.rstrip("/").replace("/", " ", 1) or "all"
        escaped_label = excerpt(label, _MAX_LABEL_CHARACTERS)[1:-1]  # without the quotes
        reward = f"{number(prefix + 'reward')} ± {number(prefix + 'reward_stderr')}".removesuffix(" ± -")
        at_k_scores = [number(prefix + name) for name in at_k_names]
        rows.append([escaped_label, f"{scores[prefix + 'prompts']:,}", reward, *at_k_scores])

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    lines.append(f"\n{scores['length/truncated']:.0%} of the completions reached their length limit.")
    num_without_reward = scores["failed"] + scores["unjudged"]
    if num_without_reward:
        lines.append(
            f"Left out: {pluralize(num_without_reward, 'sample')} without a reward, {scores['failed']} of them "
            "because a reward function failed."
        )
    if scores["failed_votes"]:
        lines.append(
            f"Left out of maj@k: {pluralize(scores['failed_votes'], 'vote')} that could not be read or compared."
        )
    return "\n".join(lines)
