"""TRL's trainer: it holds a program's objects, and hands them to a run."""

import json
import math
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from huggingface_hub import HfApi
from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import TrainOutput

from rollgrove.api.evaluating import evaluate_with_objects
from rollgrove.api.training import Run, train_with_objects
from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.compat.trl.checkpoints import open_output
from rollgrove.compat.trl.models import Model
from rollgrove.compat.trl.program import Program
from rollgrove.compat.trl.progress import EvaluationEvents, TrainingEvents
from rollgrove.compat.trl.translate import warn_of_logging
from rollgrove.errors import InputError
from rollgrove.orchestrator.metrics import mean
from rollgrove.plan.training_plan import Plan
from rollgrove.runs.identity import new_run_name
from rollgrove.utils.text import error_summary, print_text

# TRL's loop calls these, and ours would not.
_LOOP_METHODS = (
    *("compute_loss", "_compute_loss", "training_step", "prediction_step", "_prepare_inputs", "_calculate_rewards"),
    *("_generate", "_generate_single_turn", "_generate_and_score_completions", "_get_per_token_logps_and_entropies"),
    *("create_optimizer", "create_scheduler", "get_train_dataloader", "_get_train_sampler", "_save_checkpoint"),
    *("_tool_call_loop", "log", "evaluate", "save_model"),
)


class GRPOTrainer:
    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
    ) -> None:
        foreign = ["optimizers"] * any(each is not None for each in optimizers) + ["rollout_func"] * bool(rollout_func)
        replaced = [n for n in _LOOP_METHODS if getattr(type(self), n, None) is not getattr(GRPOTrainer, n, None)]
        if foreign := foreign + [f"the method {name}" for name in replaced]:
            raise InputError(f"{' and '.join(foreign)} can't be honoured, since the loop is not TRL's. Remove that.")
        name = str(getattr(model, "name_or_path", model)).rstrip("/").rpartition("/")[2]
        if not isinstance(args := args or GRPOConfig(f"{name}-GRPO"), GRPOConfig):
            raise InputError("args should be a GRPOConfig from rollgrove.compat.trl. Change that import too.")
        self.args, self.train_dataset, self.eval_dataset = args, train_dataset, eval_dataset
        self.run: Run | None = None
        """The latest run of `train`."""
        self._has_trained = False

        self._model = Model(model, processing_class, args, peft_config, quantization_config)
        self.processing_class = self._model.tokenizer if processing_class is None else processing_class
        self.callback_handler = CallbackHandler(
            [DefaultFlowCallback, *(callbacks or ())], None, self.processing_class, None, None
        )
        self._program = Program(args, self._model, self._offered, tools, environment_factory)
        self._program.add_rewards(reward_funcs, reward_processing_classes)
        self._events = EvaluationEvents(args, self.callback_handler, self._program.reward_names)
        if train_dataset is not None or not eval_dataset:
            self._program.check(train_dataset, self._during_training())
        warn_of_logging(args)
        if args.push_to_hub:
            self._hub_repository()
        self._events.send("on_init_end")

    @property
    def model(self) -> Any:
        """A model of `transformers` or `peft`, which has the trained weights."""
        self.callback_handler.model = self._model.object
        return self._model.object

    @property
    def state(self) -> TrainerState:
        return self._events.state

    @property
    def reward_funcs(self) -> tuple[Any, ...]:
        return self._program.reward_functions

    @cached_property
    def accelerator(self) -> Accelerator:
        """It has no part in training. Programs ask it whether they are the main process."""
        return Accelerator(cpu=self.args.use_cpu)

    def train(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, ignore_keys_for_eval: Any = None
    ) -> TrainOutput:
        started, events = time.monotonic(), self._events
        output, events.state = open_output(self._folder, resume_from_checkpoint)
        events.control, events.eval_sets = TrainerControl(), _ranges(self._during_training())
        self.callback_handler.model = self.model
        self._model.check_trainable()
        if resume_from_checkpoint and self._has_trained:
            self._model.forget_training()
        if self._model.has_adapter and not output.starting_adapter.exists():
            self._model.save_bare_adapter(output.starting_adapter)
        self._has_trained = True
        job = self._program.job(self.train_dataset, self._during_training(), output.run, output.starting_adapter)
        plan = Plan(job.config, job.rows)
        progress = job.given.callback = TrainingEvents(events, plan, job.pace, self._model, output, self._after_save)
        with job.diagnostics.in_their_words():
            self.run = train_with_objects(job.config, job.given)

        seconds, loss = time.monotonic() - started, mean(progress.losses.values()) or 0.0
        metrics = {
            "train_runtime": seconds,
            "train_samples_per_second": len(progress.losses) * plan.trained_per_step / seconds,
            "train_steps_per_second": math.ceil(len(progress.losses) * job.pace) / seconds,
            "train_loss": loss,
        }
        events.log(metrics)
        events.send("on_train_end")
        return TrainOutput(self.state.global_step, loss, metrics)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Sequence[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, Any]:
        if (dataset := self.eval_dataset if eval_dataset is None else eval_dataset) is None:
            raise InputError("evaluate needs an eval_dataset. Pass one to it, or to the trainer.")
        events = replace(self._events, prefix=metric_key_prefix, eval_sets=_ranges(dataset))
        self.callback_handler.model = self.model
        with tempfile.TemporaryDirectory() as adapter:
            if self._model.has_adapter:
                self._model.save_bare_adapter(Path(adapter))
            job = self._program.job(None, dataset, self._folder / "rollgrove" / f"eval-{new_run_name()}", Path(adapter))
            job.given.callback = events
            with job.diagnostics.in_their_words():
                evaluate_with_objects(job.config, {"output": job.config.output}, job.given)
        return events.scores

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        self._model.save(Path(output_dir or self._folder))
        if self.args.push_to_hub:
            self.push_to_hub("Model save")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        **model_card: Any,
    ) -> Any:
        """Uploads the model or adapter, and its tokenizer. It always waits."""
        if model_card:
            warnings.warn(f"{', '.join(model_card)}: no effect here, since no model card is written.", stacklevel=2)
        api, repository = self._hub_repository(token)
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".upload-", dir=self._folder) as folder:
            self._model.save(Path(folder))
            revision = revision or self.args.hub_revision
            return api.upload_folder(
                repo_id=repository, folder_path=folder, commit_message=commit_message, revision=revision
            )

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def log(self, logs: dict[str, Any]) -> None:
        self._events.log(logs)

    def create_model_card(self, **_: Any) -> None:
        warnings.warn("create_model_card has no effect here.", stacklevel=2)

    def is_world_process_zero(self) -> bool:
        return True

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        print_text("\n".join([f"{split} metrics", *(f"  {name} = {value}" for name, value in sorted(metrics.items()))]))

    def save_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / f"{split}_results.json").write_text(json.dumps(metrics, indent=2, sort_keys=True))

    def save_state(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self.state.save_to_json(str(self._folder / "trainer_state.json"))

    @property
    def _folder(self) -> Path:
        return Path(self.args.output_dir or ".").absolute()

    def _during_training(self) -> Any:
        wanted = self.args.eval_strategy != "no" or self.args.eval_on_start
        if wanted and self.eval_dataset is None:
            raise InputError("eval_strategy or eval_on_start is set, but there is no eval_dataset. Pass one.")
        return self.eval_dataset if wanted else None

    def _offered(self) -> dict[str, Any]:
        return {"trainer_state": self.state, "log_metric": self._events.log_metric}

    def _after_save(self) -> None:
        if self.args.push_to_hub and self.args.hub_strategy == "every_save":
            try:
                self.push_to_hub(f"Training in progress, step {self.state.global_step}")
            except Exception as error:  # the network must not end a run
                print_text(
                    f"warning: step {self.state.global_step} is saved, not pushed: {error_summary(error)}", error=True
                )

    def _hub_repository(self, token: str | None = None) -> tuple[HfApi, str]:
        api, name = HfApi(token=token or self.args.hub_token), self.args.hub_model_id or self._folder.name
        try:
            return api, api.create_repo(name, private=self.args.hub_private_repo, exist_ok=True).repo_id
        except Exception as error:  # the hub raises its own kinds
            raise InputError(
                f"the hub's repository {name} can't be used ({error_summary(error)}). Check hub_model_id, and hub_token "
                "or `hf auth login`."
            ) from error


def _ranges(datasets: Any) -> dict[str, range]:
    """Where the rows of each named data set are, when all are read one after another."""
    ranges, start = {}, 0
    for name, rows in datasets.items() if isinstance(datasets, Mapping) else ():
        ranges[name] = range(start, start := start + (len(rows) if isinstance(rows, Sized) else sum(1 for _ in rows)))
    return ranges
