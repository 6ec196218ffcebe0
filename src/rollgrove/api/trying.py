"""`rollgrove.try_config`: sample and score a few groups as training would. Nothing is trained or written."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rollgrove.api.local_model import device_context, load_sampler
from rollgrove.api.task_parts import build_reward_checks, build_ttrl_scorers, open_tasks
from rollgrove.config import Config, ConfigSource, Overrides
from rollgrove.episodes.tool_log import RecordedToolCall, with_recorded_tools
from rollgrove.errors import InputError
from rollgrove.monitor.console import Console
from rollgrove.monitor.trial_text import describe_demonstrations, describe_errors, describe_groups, describe_verdict
from rollgrove.orchestrator.by_task import groups_by_task
from rollgrove.orchestrator.rollout_scheduler import RolloutScheduler
from rollgrove.orchestrator.trial.failures import find_failures
from rollgrove.orchestrator.trial.joining import join_verdicts
from rollgrove.orchestrator.trial.records import demonstration_record, group_record
from rollgrove.orchestrator.trial.verdict import Verdict
from rollgrove.preflight.trial import TrialSetup, describe_trial, prepare_trial, resolve_trial_target
from rollgrove.preflight.user_objects import DataArgument, FunctionArgument, PathLike, collect_user_objects
from rollgrove.rewards.loading import ImportFailure
from rollgrove.rewards.recording import RecordingScorer
from rollgrove.utils.logs import hide_secrets_in_logs, log_phase
from rollgrove.utils.redaction import Redactor, without_credentials
from rollgrove.utils.runtime import Runtime
from rollgrove.utils.text import print_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """The result of `try_config`. docs/try.md describes the entries."""

    config: Config
    step: int | None
    """The step of the run whose weights were used, or None if the model is just `model.path`."""
    groups: list[dict[str, Any]]
    errors: list[dict[str, Any]]
    """Each kind of error of the rewards, the extractor, the environment and the tools, with its traceback."""
    verdict: dict[str, Any]
    notices: list[str]

    @property
    def failed(self) -> bool:
        """Whether the user's code is broken. The command then exits with status 1."""
        return bool(self.verdict["failed"])

    def as_json(self) -> dict[str, Any]:
        """Return the output of `rollgrove try --json`."""
        return {name: getattr(self, name) for name in ("step", "notices", "groups", "errors", "verdict")}

    def __repr__(self) -> str:
        return f"Trial(groups={len(self.groups)}, signal={self.verdict['signal']:.2f}, failed={self.failed})"


def try_config(
    config: ConfigSource | None = None,
    overrides: Overrides = (),
    *,
    prompts: int | None = None,
    data: DataArgument | None = None,
    eval_data: DataArgument | None = None,
    reward: FunctionArgument | Sequence[FunctionArgument] | None = None,
    extractor: FunctionArgument | None = None,
    tools: Sequence[FunctionArgument] | None = None,
    environment: FunctionArgument | None = None,
    model: PreTrainedModel | PathLike | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Trial:
    """Sample and score the first `prompts` prompts of a run (default: 8), and print them with a verdict.

    The other arguments are those of `train`. If `config` is a run, `RUN:STEP` or `RUN:best`, the samples come from
    those weights. A reward, tool or environment that fails on a sample raises nothing here: see `Trial.failed`.
    Under SFT nothing is sampled, and the first rows are printed with their loss masks.

    Raises:
        InputError: The config, data or model is wrong, or a function can't be imported or called.
    """
    datasets = {"data.train": data, "data.eval": eval_data}
    user_objects = collect_user_objects(model, tokenizer, datasets, reward, extractor, tools, environment)
    target = resolve_trial_target(config, overrides, user_objects, prompts)
    redactor = Redactor(target.config.flat())
    with redactor.hide_in_errors(), hide_secrets_in_logs(redactor), _importing_user_code():
        with log_phase(logger, "preflight checks"):
            setup = prepare_trial(target, user_objects)
        print_text(redactor(describe_trial(setup)) + "\n")
        if target.config.is_sft:
            return _show_sft_rows(setup, redactor)
        runtime = Runtime()
        with device_context(setup.inputs.hardware.device, setup.budgets), Console(total_steps=0) as console:
            trial = runtime.run(_run_trial(setup, runtime, console, redactor))

    print_text(describe_groups(trial.groups))
    if trial.errors:
        print_text(describe_errors(trial.errors), error=True)
    print_text(describe_verdict(trial.verdict))
    return trial


@contextlib.contextmanager
def _importing_user_code() -> Iterator[None]:
    """Keep Python from writing `__pycache__` next to the user's files, and give a failed import its traceback."""
    earlier_setting = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    except ImportFailure as error:
        raise InputError(without_credentials(f"{error}\n{error.traceback}")) from error.__cause__
    finally:
        sys.dont_write_bytecode = earlier_setting


async def _run_trial(setup: TrialSetup, runtime: Runtime, console: Console, redactor: Redactor) -> Trial:
    inputs = setup.inputs
    assert inputs.train_dataset is not None
    assert inputs.algorithm is not None
    tool_calls: dict[str | None, list[RecordedToolCall]] = {task.name: [] for task in inputs.tasks}
    episodes = {name: with_recorded_tools(each, tool_calls[name]) for name, each in inputs.episodes_by_task.items()}

    async with open_tasks(inputs, RecordingScorer) as scorers:
        weights = setup.target.trained_weights
        sampler, detokenizer = await load_sampler(inputs, setup.memory, setup.budgets, weights, runtime, console)
        ttrl_scorers = build_ttrl_scorers(inputs, scorers)
        console.phase("sampling and scoring", count_tokens=lambda: sampler.tokens_generated)
        start_time = time.perf_counter()
        scheduler = RolloutScheduler(setup.plan, inputs.train_dataset, sampler, episodes, scorers, ttrl_scorers)
        with log_phase(logger, "sampling and scoring"):
            all_groups = await scheduler.unfiltered_groups(step=1)
        sampling_seconds = time.perf_counter() - start_time - scheduler.idle_seconds

    decode = inputs.model_source.tokenizer.decode
    reward_checks = build_reward_checks(inputs, detokenizer)
    records = []
    errors = []
    verdicts = {}
    for name, groups in groups_by_task(all_groups).items():
        scorer = scorers[name]
        config = inputs.config.for_task(name)
        failures = find_failures(groups, scorer, tool_calls[name])
        verdict = Verdict(config, inputs.algorithm, groups, failures, scorer, reward_checks[name], sampling_seconds)
        for group, has_signal in zip(groups, verdict.signals, strict=True):
            records.append(group_record(group, has_signal, scorer, decode, redactor))
        errors += [asdict(each) | {"task": name, "error": without_credentials(each.error)} for each in failures]
        verdicts[name] = verdict.as_json()
    return Trial(
        config=setup.target.config,
        step=weights.step if weights else None,
        groups=records,
        errors=redactor(errors),
        verdict=redactor(join_verdicts(verdicts)),
        notices=redactor(setup.notices),
    )


def _show_sft_rows(setup: TrialSetup, redactor: Redactor) -> Trial:
    """Return the first rows with their loss masks. SFT samples nothing, so no weights are loaded."""
    inputs = setup.inputs
    assert inputs.train_dataset is not None
    prompts = [inputs.train_dataset[draw.prompt_index] for draw in setup.plan.prompt_draws(step=1)]
    records = redactor([demonstration_record(prompt, inputs.model_source.tokenizer.decode) for prompt in prompts])
    print_text(describe_demonstrations(records))
    verdict = {"failed": False, "groups": len(records), "signal": 1.0, "problems": []}
    return Trial(setup.target.config, None, records, errors=[], verdict=verdict, notices=redactor(setup.notices))
