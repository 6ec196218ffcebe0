"""Reading the score of each prompt from the saved samples, for an evaluation that has no file of prompt scores."""

from collections import defaultdict
from pathlib import Path

from rollgrove.monitor.comparison.results import ComparedRun
from rollgrove.monitor.plotted_metrics import is_number
from rollgrove.runs import files
from rollgrove.runs.prompt_keys import prompt_key
from rollgrove.runs.prompt_scores import RowScores
from rollgrove.runs.samples import join_branches


def rows_from_samples(run: ComparedRun, path: Path) -> tuple[list[RowScores], list[str]]:
    """Return the rows of the samples in `path`, and a note if some are missing. Return none if they would be biased."""
    groups = defaultdict(list)
    for sample in join_branches(files.read_lines(path)):
        groups[str(sample.get("dataset")), str(sample.get("row_index"))].append(sample)

    rows = []
    for (dataset, _), samples in groups.items():
        key = prompt_key(samples[0])
        rewards = [sample["reward"] if is_number(sample.get("reward")) else None for sample in samples]
        task = samples[0].get("task")
        question = f"{task}/{key}" if task else key
        rows.append(RowScores(dataset, question, prompt_key=key, row_key=None, rewards=rewards, correct=None))

    num_rows = run.scores.get("rows", run.scores.get("prompts", 0))  # In version 1, each row was a prompt.
    if rows and len(rows) >= num_rows:
        return rows, []

    problem = f"{run.name} has no file of prompt scores, which older releases did not write, and"
    advice = "Score its checkpoint with rollgrove eval, and compare the folder that this writes."
    if not rows:
        return [], [f"{problem} no saved samples of this evaluation. So it has no paired difference. {advice}"]
    if any("step_groups" in samples[0] for samples in groups.values()):
        return [], [
            f"{problem} log.rollout_mb let it save only {len(rows):,} of its {num_rows:,} eval rows. Those favour the "
            f"worst and the best rewards, so a paired difference would be biased, and there is none. {advice}"
        ]
    # The first release saved rows in their order until the limit, whatever their rewards were.
    return rows, [f"{problem} saved only the first {len(rows):,} of its {num_rows:,} eval rows. Only those are paired."]
