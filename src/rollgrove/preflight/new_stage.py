"""The plan's lines about a later stage, which takes only the weights from the checkpoint of `train --from`."""

from rollgrove.config import Config
from rollgrove.preflight.branch_source import BranchSource
from rollgrove.runs.stage import Stage


def describe_stage(stage: Stage, config: Config) -> list[str]:
    lines = [
        f"begins with {stage.describe()}",
        "only the weights carry over: the optimizer, the learning rate schedule and the data start anew, at step 1",
    ]
    if config.algorithm.kl_coef:
        lines.append(f"the KL reference is {config.algorithm.kl_reference or 'that checkpoint'}")
    if config.algorithm.has_critic:
        origin = "critic.path" if config.critic.path else "that checkpoint, with a value head of zeros"
        lines.append(f"the critic is new, from {origin}")
    return lines


def new_stage_notices(source: BranchSource, config: Config) -> list[str]:
    notices = [*source.checkpoint.notices, *source.dependency_notices(config)]
    if source.algorithm == "sft" and config.algorithm.trains_on_rewards and "train.lr" not in source.changes:
        notices.append(
            f"train.lr is {config.train.lr:g}, as in the SFT run. RL usually needs a lower learning rate. If the "
            "settings come from that run, also check data.train and train.steps, which counts from step 1."
        )
    return notices
