"""`GRPOTrainer`, with the interface of TRL's class. Each `train` or `evaluate` call starts a rollgrove run."""

import json
import logging
import math
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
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
from rollgrove.compat.trl.callbacks import EventDispatcher, TrainingCallback
from rollgrove.compat.trl.checkpoints import open_output_dir
from rollgrove.compat.trl.datasets import eval_set_ranges
from rollgrove.compat.trl.models import UserModel
from rollgrove.compat.trl.run_inputs import RunInputsBuilder
from rollgrove.compat.trl.translate import warn_about_logging_arguments
from rollgrove.errors import InputError
from rollgrove.orchestrator.metrics import mean
from rollgrove.plan.training_plan import Plan
from rollgrove.runs.identity import new_run_name
from rollgrove.utils.text import error_summary, print_text

logger = logging.getLogger(__name__)

# TRL's training loop calls these methods, and rollgrove's does not. A subclass that overrides one is refused, since the
# override would be ignored.
_TRL_LOOP_METHODS = (
    "compute_loss",
    "_compute_loss",
    "training_step",
    "prediction_step",
    "_prepare_inputs",
    "_calculate_rewards",
    "_generate",
    "_generate_single_turn",
    "_generate_and_score_completions",
    "_get_per_token_logps_and_entropies",
    "create_optimizer",
    "create_scheduler",
    "get_train_dataloader",
    "_get_train_sampler",
    "_save_checkpoint",
    "_tool_call_loop",
    "log",
    "evaluate",
    "save_model",
)


class GRPOTrainer:
    """A replacement for TRL's `GRPOTrainer`. docs/trl.md lists what is supported, and the differences."""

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
        _refuse_loop_customizations(type(self), optimizers, rollout_func)
        model_name = str(getattr(model, "name_or_path", model)).rstrip("/").rpartition("/")[2]
        args = args or GRPOConfig(f"{model_name}-GRPO")
        if not isinstance(args, GRPOConfig):
            raise InputError("args must be a GRPOConfig from rollgrove.compat.trl. Import GRPOConfig from there too.")
        self.args = args
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.run: Run | None = None
        """The rollgrove run of the latest `train` call."""
        self._has_trained = False

        self._model = UserModel(model, processing_class, args, peft_config, quantization_config)
        self.processing_class = self._model.tokenizer if processing_class is None else processing_class
        self.callback_handler = CallbackHandler(
            [DefaultFlowCallback, *(callbacks or ())],
            model=None,  # set later, so that the weights are not loaded yet
            processing_class=self.processing_class,
            optimizer=None,
            lr_scheduler=None,
        )
        self._builder = RunInputsBuilder(args, self._model, self._reward_kwargs, tools, environment_factory)
        self._builder.add_rewards(reward_funcs, reward_processing_classes)
        self._events = EventDispatcher(args, self.callback_handler, self._builder.reward_names)

        # A trainer that has only an eval_dataset is checked later, in `evaluate`.
        if train_dataset is not None or not eval_dataset:
            self._builder.check(train_dataset, self._eval_dataset_for_training())
        warn_about_logging_arguments(args)
        if args.push_to_hub:
            self._create_hub_repository()  # a bad name or token should fail now, not at the first save
        self._events.send("on_init_end")

    @property
    def model(self) -> Any:
        """The `transformers` or `peft` model. After `train`, it has the trained weights."""
        self.callback_handler.model = self._model.module
        return self._model.module

    @property
    def state(self) -> TrainerState:
        return self._events.state

    @property
    def reward_funcs(self) -> tuple[Any, ...]:
        return self._builder.reward_functions

    @cached_property
    def accelerator(self) -> Accelerator:
        """An `Accelerator` that takes no part in training. Scripts use it to ask whether they are the main process."""
        return Accelerator(cpu=self.args.use_cpu)

    def train(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None, ignore_keys_for_eval: Any = None
    ) -> TrainOutput:
        """Train the model, from the start or from a checkpoint. `ignore_keys_for_eval` is ignored."""
        started = time.monotonic()
        events = self._events
        output, events.state = open_output_dir(self._output_dir, resume_from_checkpoint)
        eval_dataset = self._eval_dataset_for_training()
        events.control = TrainerControl()
        events.eval_sets = eval_set_ranges(eval_dataset)

        self.callback_handler.model = self.model
        self._model.check_trainable()
        if resume_from_checkpoint and self._has_trained:
            self._model.restore_initial_weights()
        if self._model.has_adapter and not output.starting_adapter.exists():
            self._model.save_adapter_for_run(output.starting_adapter)
        self._has_trained = True

        inputs = self._builder.build(
            self.train_dataset, eval_dataset, run_folder=output.run_folder, adapter_folder=output.starting_adapter
        )
        plan = Plan(inputs.config, inputs.num_rows)
        callback = TrainingCallback(events, plan, inputs.trl_steps_per_step, self._model, output, self._after_save)
        inputs.user_objects.callback = callback
        with inputs.diagnostics.explain_translated_keys():
            self.run = train_with_objects(inputs.config, inputs.user_objects)

        seconds = time.monotonic() - started
        loss = mean(callback.losses.values()) or 0.0
        num_steps = len(callback.losses)
        metrics = {
            "train_runtime": seconds,
            "train_samples_per_second": num_steps * plan.trained_per_step / seconds,
            "train_steps_per_second": math.ceil(num_steps * inputs.trl_steps_per_step) / seconds,
            "train_loss": loss,
        }
        events.log(metrics)
        events.send("on_train_end")
        return TrainOutput(self.state.global_step, loss, metrics)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Sequence[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, Any]:
        """Evaluate the current model, and return the metrics under TRL's names. `ignore_keys` is ignored."""
        if eval_dataset is None:
            eval_dataset = self.eval_dataset
        if eval_dataset is None:
            raise InputError("evaluate needs an eval_dataset. Pass one to evaluate, or to the trainer.")
        events = replace(self._events, metric_key_prefix=metric_key_prefix, eval_sets=eval_set_ranges(eval_dataset))
        self.callback_handler.model = self.model

        with tempfile.TemporaryDirectory() as temporary:
            adapter_folder = Path(temporary)
            if self._model.has_adapter:
                self._model.save_adapter_for_run(adapter_folder)
            run_folder = self._output_dir / "rollgrove" / f"eval-{new_run_name()}"
            inputs = self._builder.build(None, eval_dataset, run_folder=run_folder, adapter_folder=adapter_folder)
            inputs.user_objects.callback = events
            with inputs.diagnostics.explain_translated_keys():
                evaluate_with_objects(inputs.config, {"output": inputs.config.output}, inputs.user_objects)
        return events.eval_metrics

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Save the model or adapter with its tokenizer. Also upload it, if `args.push_to_hub` is set."""
        self._model.save(Path(output_dir or self._output_dir))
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
        """Upload the model or adapter, and its tokenizer. The call waits for the upload, whatever `blocking` is."""
        if model_card:
            warnings.warn(f"{', '.join(model_card)}: no effect in rollgrove, which writes no model card.", stacklevel=2)
        api, repo_id = self._create_hub_repository(token)
        self._output_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".upload-", dir=self._output_dir) as folder:
            self._model.save(Path(folder))
            logger.info("uploading the model to the hub repository %s", repo_id)
            started = time.monotonic()
            commit = api.upload_folder(
                repo_id=repo_id,
                folder_path=folder,
                commit_message=commit_message,
                revision=revision or self.args.hub_revision,
            )
            logger.info("uploaded the model to %s in %.1f s", repo_id, time.monotonic() - started)
            return commit

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def log(self, logs: dict[str, Any]) -> None:
        self._events.log(logs)

    def create_model_card(self, **_: Any) -> None:
        warnings.warn("create_model_card has no effect in rollgrove.", stacklevel=2)

    def is_world_process_zero(self) -> bool:
        return True

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        lines = [f"  {name} = {value}" for name, value in sorted(metrics.items())]
        print_text("\n".join([f"{split} metrics", *lines]))

    def save_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        self._output_dir.mkdir(parents=True, exist_ok=True)
        (self._output_dir / f"{split}_results.json").write_text(json.dumps(metrics, indent=2, sort_keys=True))

    def save_state(self) -> None:
        self._output_dir.mkdir(parents=True, exist_ok=True)
        self.state.save_to_json(str(self._output_dir / "trainer_state.json"))

    @property
    def _output_dir(self) -> Path:
        return Path(self.args.output_dir or ".").absolute()

    def _eval_dataset_for_training(self) -> Any:
        """Return the eval dataset if the arguments ask for evaluations during training, and None otherwise."""
        if self.args.eval_strategy == "no" and not self.args.eval_on_start:
            return None
        if self.eval_dataset is None:
            raise InputError("eval_strategy or eval_on_start is set, but there is no eval_dataset. Pass one.")
        return self.eval_dataset

    def _reward_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments that reward functions get from the trainer."""
        return {"trainer_state": self.state, "log_metric": self._events.log_metric}

    def _after_save(self) -> None:
        """Upload the model after a checkpoint, if the arguments ask for that."""
        if self.args.push_to_hub and self.args.hub_strategy == "every_save":
            try:
                self.push_to_hub(f"Training in progress, step {self.state.global_step}")
            except Exception as error:  # a network failure must not end the run
                print_text(
                    f"warning: step {self.state.global_step} was saved, but could not be pushed to the hub: "
                    f"{error_summary(error)}",
                    error=True,
                )

    def _create_hub_repository(self, token: str | None = None) -> tuple[HfApi, str]:
        """Create the hub repository unless it exists. Return a client and the repository's full id."""
        api = HfApi(token=token or self.args.hub_token)
        name = self.args.hub_model_id or self._output_dir.name
        try:
            return api, api.create_repo(name, private=self.args.hub_private_repo, exist_ok=True).repo_id
        except Exception as error:  # huggingface_hub raises many exception types
            raise InputError(
                f"the hub repository {name} can't be used ({error_summary(error)}). Check hub_model_id, and set "
                "hub_token or run `hf auth login`."
            ) from error


def _refuse_loop_customizations(trainer_class: type, optimizers: tuple[Any, Any], rollout_func: Any) -> None:
    """Raise `InputError` for arguments and overridden methods that only TRL's own training loop could use."""
    unsupported = []
    if any(item is not None for item in optimizers):
        unsupported.append("optimizers")
    if rollout_func:
        unsupported.append("rollout_func")
    for name in _TRL_LOOP_METHODS:
        if getattr(trainer_class, name, None) is not getattr(GRPOTrainer, name, None):
            unsupported.append(f"the method {name}")
    if unsupported:
        raise InputError(
            f"rollgrove runs its own training loop, which can't use {' or '.join(unsupported)}. Remove that."
        )
