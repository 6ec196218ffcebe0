"""`GRPOTrainer`, with the interface of TRL's class. Each `train` or `evaluate` call starts a rollgrove run."""

import json
import math
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import TrainOutput

from rollgrove.api.evaluating import evaluate_with_objects
from rollgrove.api.training import Run, train_with_objects
from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.compat.trl.attributes import TrainerAttributes, as_list, refuse_loop_replacements
from rollgrove.compat.trl.best_model import finish_with_best_model
from rollgrove.compat.trl.callbacks import EventDispatcher, TrainingCallback
from rollgrove.compat.trl.changes import Watch
from rollgrove.compat.trl.checkpoints import open_output_dir
from rollgrove.compat.trl.datasets import StreamCache, choose_eval_dataset, snapshot_dataset
from rollgrove.compat.trl.environments import EnvironmentAdapter
from rollgrove.compat.trl.hub import HubRepository
from rollgrove.compat.trl.models import UserModel
from rollgrove.compat.trl.run_inputs import RunInputs, RunInputsBuilder
from rollgrove.compat.trl.shims import DataLoaderShim
from rollgrove.compat.trl.translate import warn_about_logging_arguments
from rollgrove.errors import InputError, RunError
from rollgrove.orchestrator.metrics import mean
from rollgrove.plan.training_plan import Plan
from rollgrove.runs.identity import new_run_name
from rollgrove.utils.text import error_summary, print_text


class GRPOTrainer:
    """A replacement for TRL's `GRPOTrainer`. docs/trl.md lists what is supported, and the differences."""

    # Scripts read these to choose how to save. rollgrove's workers shard their own copy, never `trainer.model`.
    is_deepspeed_enabled = False
    is_fsdp_enabled = False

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
        refuse_loop_replacements(self, _OWN_MEMBERS, optimizers, rollout_func)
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
        self._training: TrainingCallback | None = None
        """The callback of the run, while `train` is running."""
        self.optimizer: Any = None
        self.lr_scheduler: Any = None
        self.hub_model_id: str | None = None

        self._user_model: UserModel | None = UserModel(model, processing_class, args, peft_config, quantization_config)
        self.processing_class = self._model.tokenizer if processing_class is None else processing_class
        self.callback_handler = CallbackHandler(
            [DefaultFlowCallback, *(callbacks or ())],
            model=None,  # set later, so that the weights are not loaded yet
            processing_class=self.processing_class,
            optimizer=None,
            lr_scheduler=None,
        )
        self.tools = list(tools or ())
        self._environment = None if environment_factory is None else EnvironmentAdapter(environment_factory)
        self._streams = StreamCache()
        builder = self._new_builder(args)
        builder.add_rewards(reward_funcs, reward_processing_classes)
        builder.add_environment_reward()
        self._reward_funcs = list(builder.reward_functions)
        self.reward_func_names = builder.reward_names
        self.reward_processing_classes = as_list(reward_processing_classes)
        self.reward_processing_classes += [None] * (len(self._reward_funcs) - len(self.reward_processing_classes))
        self._attributes = TrainerAttributes(self, len(as_list(reward_funcs)), _OWN_MEMBERS)
        # `log` is looked up at each call, because a script may replace it.
        self._events = EventDispatcher(args, self.callback_handler, builder.reward_names, lambda logs: self.log(logs))
        # Scripts written before TRL had `log_metric` append their metrics to these lists.
        self._metrics = dict.fromkeys(("train", "eval"), self._events.custom_metrics)

        # A trainer that has only an eval_dataset is checked later, in `evaluate`.
        if train_dataset is not None or not eval_dataset:
            builder.check(train_dataset, self._eval_dataset_for_training())
        self._logging_arguments = warn_about_logging_arguments(args)
        if args.push_to_hub:
            self.init_hf_repo()  # a bad name or token should fail now, not at the first save
        self._events.send("on_init_end")

    @property
    def model(self) -> Any:
        """The `transformers` or `peft` model. During and after `train`, it has the trained weights."""
        if self._user_model is None:
            return None
        if self._training:
            self._training.model_sync.note_use()
        self.callback_handler.model = self._model.module
        return self._model.module

    @model.setter
    def model(self, model: Any) -> None:
        """Replace the model, for example by `model.merge_and_unload()`. None frees its memory."""
        if self._user_model and self._model.is_loaded and model is self._model.module:
            return
        if self._training:
            raise RunError("the script has replaced trainer.model during training. Do that before or after train().")
        self._user_model = None if model is None else UserModel(model, self.processing_class, self.args, None, None)
        self.callback_handler.model = None
        self._has_trained = False

    @model.deleter
    def model(self) -> None:
        self.model = None

    model_wrapped = model

    @property
    def state(self) -> TrainerState:
        return self._events.state

    @property
    def control(self) -> TrainerControl:
        return self._events.control

    @control.setter
    def control(self, control: TrainerControl) -> None:
        self._events.control = control

    @property
    def reward_funcs(self) -> list[Any]:
        """The reward functions. A reward model is wrapped in one, and an environment's `get_reward` is the last."""
        return self._reward_funcs

    @reward_funcs.setter
    def reward_funcs(self, reward_funcs: Any) -> None:
        self._reward_funcs = as_list(reward_funcs)

    @property
    def is_in_train(self) -> bool:
        return self._training is not None

    @cached_property
    def accelerator(self) -> Accelerator:
        """An `Accelerator` that takes no part in training. Scripts use it to ask whether they are the main process."""
        return Accelerator(cpu=self.args.use_cpu)

    def train(
        self,
        resume_from_checkpoint: str | os.PathLike[str] | bool | None = None,
        ignore_keys_for_eval: Any = None,
        trial: Any = None,
    ) -> TrainOutput:
        """Train the model, from the start or from a checkpoint. The other arguments have no effect, as under TRL."""
        if self._training:
            raise RunError("the script has called train() during training. Call it after the first call has returned.")
        started = time.monotonic()
        builder = self._present_builder()
        self._logging_arguments += warn_about_logging_arguments(self.args, self._logging_arguments)
        events = self._events
        output, events.state = open_output_dir(self._output_dir, resume_from_checkpoint)
        eval_dataset = self._eval_dataset_for_training()
        events.reward_names = builder.reward_names
        events.control = TrainerControl()

        self._connect_callbacks()
        self._model.check_trainable()
        if resume_from_checkpoint and self._has_trained:
            self._model.restore_initial_weights()
        if self._model.has_adapter and not output.starting_adapter.exists():
            self._model.save_adapter_for_run(output.starting_adapter)
        self._has_trained = True

        inputs = builder.build(
            self.train_dataset,
            eval_dataset,
            run_folder=output.run_folder,
            adapter_folder=output.starting_adapter,
            training=True,
        )
        events.eval_sets = inputs.eval_sets
        plan = Plan(inputs.config, inputs.num_rows)
        settings = Watch(partial(self._snapshot, evaluates=eval_dataset is not None))
        callback = TrainingCallback(
            events,
            plan,
            inputs.trl_steps_per_step,
            self._model,
            output,
            save_model=lambda folder: self.save_model(str(folder), _internal_call=True),
            after_save=self._after_save,
            settings=settings,
        )
        self._run_training(inputs, callback)

        seconds = time.monotonic() - started
        loss = mean(callback.losses.values()) or 0.0
        num_steps = len(callback.losses)
        metrics = {
            "train_runtime": seconds,
            "train_samples_per_second": num_steps * plan.trained_per_step / seconds,
            "train_steps_per_second": math.ceil(num_steps * inputs.trl_steps_per_step) / seconds,
            "train_loss": loss,
        }
        self.log(metrics)
        finish_with_best_model(self.state, output, self.args, self._model)
        events.send("on_train_end")
        return TrainOutput(self.state.global_step, loss, metrics)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Sequence[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, Any]:
        """Evaluate the current model, and return the metrics under TRL's names. `ignore_keys` is ignored."""
        eval_dataset = choose_eval_dataset(eval_dataset, self.eval_dataset)
        builder = self._present_builder()
        self._connect_callbacks()

        with tempfile.TemporaryDirectory() as temporary:
            adapter_folder = Path(temporary)
            if self._model.has_adapter:
                self._model.save_adapter_for_run(adapter_folder)
            run_folder = self._output_dir / "rollgrove" / f"eval-{new_run_name()}"
            inputs = builder.build(
                None, eval_dataset, run_folder=run_folder, adapter_folder=adapter_folder, training=False
            )
            events = replace(
                self._events,
                reward_names=builder.reward_names,
                metric_key_prefix=metric_key_prefix,
                eval_sets=inputs.eval_sets,
            )
            inputs.user_objects.callback = events
            with inputs.diagnostics.explain_translated_keys():
                evaluate_with_objects(inputs.config, {"output": inputs.config.output}, inputs.user_objects)
        return events.eval_metrics

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Save the model or adapter with its tokenizer.

        If `args.push_to_hub` is set, also upload it, unless `_internal_call` is set.
        """
        if self._training and not _internal_call:
            self._training.model_sync.note_use()
        self._model.save(Path(output_dir or self._output_dir))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **model_card: Any,
    ) -> Any:
        """Upload the model or adapter, and its tokenizer. Without `blocking`, the result is a finished `Future`."""
        if model_card:
            warnings.warn(f"{', '.join(model_card)}: no effect in rollgrove, which writes no model card.", stacklevel=2)
        self._events.send("on_push_begin")
        repository = self._open_hub_repository(token, private)
        commit = repository.upload(self._model.save, commit_message, revision or self.args.hub_revision)
        if blocking:
            return commit
        future: Future[Any] = Future()
        future.set_result(commit)
        return future

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        self._open_hub_repository(token, private)

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        self._events.record(logs)

    def create_model_card(self, *_: Any, **__: Any) -> None:
        warnings.warn("create_model_card has no effect in rollgrove.", stacklevel=2)

    def is_world_process_zero(self) -> bool:
        return True

    def is_local_process_zero(self) -> bool:
        return True

    def get_num_trainable_parameters(self) -> int:
        return sum(weight.numel() for weight in self._model.module.parameters() if weight.requires_grad)

    def get_learning_rates(self) -> list[float]:
        if self.optimizer is None:
            raise InputError("get_learning_rates needs an optimizer, which exists only after train() has started.")
        return [group["lr"] for group in self.optimizer.param_groups]

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        lines = [f"  {name} = {value}" for name, value in sorted(metrics.items())]
        print_text("\n".join([f"{split} metrics", *lines]))

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Write `{split}_results.json`. With `combined`, also add the metrics to all_results.json."""
        self._output_dir.mkdir(parents=True, exist_ok=True)
        (self._output_dir / f"{split}_results.json").write_text(json.dumps(metrics, indent=2, sort_keys=True))
        if combined:
            path = self._output_dir / "all_results.json"
            earlier = json.loads(path.read_text()) if path.exists() else {}
            path.write_text(json.dumps({**earlier, **metrics}, indent=2, sort_keys=True))

    def save_state(self) -> None:
        self._output_dir.mkdir(parents=True, exist_ok=True)
        self.state.save_to_json(str(self._output_dir / "trainer_state.json"))

    @property
    def _model(self) -> UserModel:
        if self._user_model is None:
            raise InputError("the script has removed trainer.model. Assign a model to it, or build a new trainer.")
        return self._user_model

    @property
    def _output_dir(self) -> Path:
        return Path(self.args.output_dir or ".").absolute()

    def _new_builder(self, args: GRPOConfig) -> RunInputsBuilder:
        return RunInputsBuilder(args, self._model, self._reward_kwargs, self.tools, self._environment, self._streams)

    def _present_builder(self) -> RunInputsBuilder:
        """Return a builder with all that the script has changed since it built the trainer."""
        builder = self._new_builder(self._attributes.effective_args(self))
        has_all_tokenizers = len(self.reward_processing_classes) == len(self.reward_funcs)
        tokenizers = self.reward_processing_classes if has_all_tokenizers else None
        builder.add_rewards(self.reward_funcs, tokenizers, self.reward_func_names)
        return builder

    def _connect_callbacks(self) -> None:
        """Make the events use the present arguments, callbacks and model. This loads the model's weights."""
        self._events.args = self.args
        self._events.handler = self.callback_handler
        self.callback_handler.model = self.model

    def _snapshot(self, *, evaluates: bool) -> dict[str, Any]:
        """Return what a training run has read from the trainer, by the names that a script uses."""
        values = self._attributes.snapshot(self) | snapshot_dataset("train_dataset", self.train_dataset)
        if evaluates:
            values |= snapshot_dataset("eval_dataset", self.eval_dataset)
        return values

    def _run_training(self, inputs: RunInputs, callback: TrainingCallback) -> None:
        handler = self.callback_handler
        self.optimizer = handler.optimizer = callback.optimizer
        self.lr_scheduler = handler.lr_scheduler = callback.lr_scheduler
        updates_per_epoch = callback.plan.steps_per_epoch * inputs.trl_steps_per_step
        num_batches = math.ceil(updates_per_epoch * self.args.gradient_accumulation_steps)
        handler.train_dataloader = DataLoaderShim(self.train_dataset, num_batches)

        inputs.user_objects.callback = callback
        self._training = callback
        try:
            with inputs.diagnostics.explain_translated_keys():
                self.run = train_with_objects(inputs.config, inputs.user_objects)
        finally:
            self._training = None
            callback.model_sync.close()
        callback.warn_about_last_changes()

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

    def _open_hub_repository(self, token: str | None, private: bool | None) -> HubRepository:
        repository = HubRepository(self.args, self._output_dir, token, private)
        self.hub_model_id = repository.repo_id
        return repository


# A script may patch the class itself, so its original members are kept for comparison.
_OWN_MEMBERS = dict(vars(GRPOTrainer))
