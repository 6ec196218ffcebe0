"""`rollgrove.train`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rollgrove.api.local import computing, load_sampler
from rollgrove.config import Config, ConfigSource, Overrides, load_config
from rollgrove.describe import describe_training
from rollgrove.errors import InputError
from rollgrove.evaluation import Evaluator
from rollgrove.given import Data, Entry, PathLike, collect
from rollgrove.health import Health
from rollgrove.learner.local import LocalLearner
from rollgrove.loop import Loop
from rollgrove.preflight import Preflight, preflight
from rollgrove.rewards.scorer import Scorer
from rollgrove.rewards.ttrl import Voter
from rollgrove.runs.console import Console, say
from rollgrove.runtime import Runtime


@dataclass(frozen=True)
class Run:
    """A finished run."""

    path: Path
    config: Config
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]
    """The lines of metrics.jsonl."""

    @property
    def model_path(self) -> Path:
        return self.path / "model"

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, steps={self.summary['steps']})"


def train(
    config: ConfigSource | None = None,
    overrides: Overrides = (),
    *,
    data: Data | None = None,
    eval_data: Data | None = None,
    reward: Entry | Sequence[Entry] | None = None,
    extractor: Entry | None = None,
    model: PreTrainedModel | PathLike | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Run:
    """Train, or resume the run in the config's `output`.

    `config` is a path, a recipe's name, a mapping or a Config, and `overrides` are as for `load_config`. The keywords
    replace `data.train`, `data.eval`, `reward.functions`, `ttrl.extractor` and `model.path`. A model object is
    converted to fp32 and trained in place. Raises InputError, RunError or Interrupted.
    """
    given = collect(model, tokenizer, {"data.train": data, "data.eval": eval_data}, reward, extractor)
    checked = preflight(load_config({} if config is None else config, overrides, given.overrides), given)
    say(describe_training(checked) + "\n")
    folder, runtime = checked.folder, Runtime()
    resolved = checked.plan.config.model_copy(update={"output": str(folder.path)})
    device = checked.inputs.hardware.device
    with folder.held(), computing(device, checked.budgets), Console(checked.plan.steps) as console:
        summary = runtime.run(_train(checked, resolved, runtime, console))
    return Run(folder.path, resolved, summary, folder.history())


async def _train(checked: Preflight, config: Config, runtime: Runtime, console: Console) -> dict[str, Any]:
    inputs, budgets, folder, checkpoint = checked.inputs, checked.budgets, checked.folder, checked.checkpoint
    # Another run may have used the folder between the plan and the lock.
    folder.check(config, checked.data.fingerprint)
    if folder.latest_checkpoint() != checkpoint:
        raise InputError(f"output is {folder.path}, which another run has just written to. Run the command again.")
    async with Scorer(inputs.rewards, inputs.extractor, config.reward) as scorer:
        console.phase("loading the model")
        model, policy, sampler = await runtime.compute(
            load_sampler, inputs, checked.footprint, budgets, runtime, console
        )
        learner = await runtime.compute(LocalLearner, inputs.source, model, policy, config, budgets, runtime)
        voter = Voter(scorer, config.rollout.samples_per_prompt) if config.ttrl else None
        if checkpoint:
            await learner.restore(checkpoint.path)
            if voter:
                voter.restore(checkpoint.state)
        runtime.defer_signals()
        folder.begin(config, checked.as_json(), checkpoint)
        loop = Loop(
            plan=checked.plan,
            prompts=checked.data,
            sampler=sampler,
            scorer=scorer,
            voter=voter,
            learner=learner,
            evaluator=Evaluator(config, inputs.held_out, sampler, scorer),
            health=Health(config, inputs.hardware.precision),
            folder=folder,
            console=console,
            runtime=runtime,
        )
        return await loop.run(checkpoint)
