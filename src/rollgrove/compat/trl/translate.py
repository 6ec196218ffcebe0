"""Translating a GRPOConfig into rollgrove's config keys.

A notice is an informational line that is printed before the run.
"""

import math
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar, get_args

from rollgrove.compat.diagnostics import Diagnostics
from rollgrove.compat.machine import count_gpus, usable_trackers, why_vllm_is_unusable
from rollgrove.compat.trl import table
from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.compat.trl.batch_sizes import BatchSizes, convert_batch_sizes
from rollgrove.compat.trl.metrics import RUN_METRIC_PREFIX
from rollgrove.config.outputs import TrackerName
from rollgrove.utils import extras
from rollgrove.utils.text import did_you_mean, excerpt, pluralize

T = TypeVar("T")

# The keys of the next five dicts are the supported values of a TRL argument, and the values are rollgrove's.
_AGGREGATIONS = {
    "dapo": "token-mean",
    "bnpo": "token-mean",
    "cispo": "token-mean",
    "grpo": "seq-mean-token-mean",
    "sapo": "seq-mean-token-mean",
    "dr_grpo": "seq-mean-token-sum-norm",
    "luspo": "seq-mean-token-sum",
}
_ADVANTAGES = {"sum_then_normalize": "grpo", "normalize_then_sum": "gdpo"}
_ADVANTAGE_SCALES = {"group": "group", "batch": "batch", "none": "none", "true": "group", "false": "none"}
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
_IMPORTANCE_SAMPLING_MODES = {
    "sequence_mask": ("sequence", "mask"),
    "sequence_truncate": ("sequence", "truncate"),
    "token_mask": ("token", "mask"),
    "token_truncate": ("token", "truncate"),
}
_ADAMW = ("adamw_torch", "adamw_torch_fused")
_LOW_MEMORY_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit", "paged_adamw_32bit")

# The value for a limit that TRL leaves unset and rollgrove requires. It is too large to be reached.
_NO_LIMIT = 10**9
# TRL adds this to the standard deviation of the rewards before it divides by it.
_TRL_ADVANTAGE_EPS = 1e-4
# The largest probability ratio of the cispo loss, if epsilon_high is not set.
_DEFAULT_CISPO_CAP = 5.0
# TRL waits for reward functions and tools without a time limit. An hour comes close to that.
_TIMEOUT_SECONDS = 3600.0
# `episode.max_observation_tokens` must leave room for an environment's first observation, as well as for tool results.
_MIN_OBSERVATION_TOKENS = 1024


@dataclass(frozen=True)
class Translation:
    settings: dict[str, Any]
    """The values of rollgrove's config keys, by dotted key."""
    batch_sizes: BatchSizes
    diagnostics: Diagnostics


def translate(args: GRPOConfig, num_rows: int, *, multi_turn: bool) -> Translation:
    """Translate `args` for a training set of `num_rows` rows. `multi_turn` is set if there are tools or an environment.

    Unsupported values don't raise here. The diagnostics collect them, so that they are all reported together.
    """
    diagnostics = Diagnostics(_by_argument(table.TRANSLATED))
    translator = _Translator(args, diagnostics)
    batch_sizes = convert_batch_sizes(args, diagnostics)

    settings = translator.sampling_settings()
    if multi_turn:
        settings |= translator.episode_settings()
    settings |= translator.algorithm_settings()
    settings |= translator.training_settings(batch_sizes, num_rows)
    settings |= translator.hardware_settings(settings)
    settings |= translator.tracker_settings()
    settings |= translator.best_model_settings()
    translator.check_other_arguments()
    return Translation(settings, batch_sizes, diagnostics)


def warn_about_logging_arguments(args: GRPOConfig, already_named: Collection[str] = ()) -> list[str]:
    """Warn if the script sets arguments that only affect TRL's own logging. Return the names in the warning."""
    candidates = set(table.LOGGING.split()).difference(already_named)
    names = [name for name in _non_default_arguments(args) if name in candidates]
    if names:
        warnings.warn(
            f"{', '.join(names)}: no effect in rollgrove. Metrics and completions are saved in the run folder, under "
            f"{os.path.join(args.output_dir or '', 'rollgrove')}.",  # noqa: PTH118
            stacklevel=3,
        )
    return names


def _non_default_arguments(args: GRPOConfig) -> list[str]:
    """Return the names of the arguments that differ from their defaults. None, False, 0 and empty count as equal."""
    defaults = GRPOConfig(use_cpu=args.use_cpu)
    names = []
    for field in fields(GRPOConfig):
        value = getattr(args, field.name)
        default = getattr(defaults, field.name)
        if value != default and (value or default):
            names.append(field.name)
    return names


def _by_argument(entries: Mapping[str, str]) -> dict[str, str]:
    """Expand a dict of table.py, whose keys can list several arguments, into one entry for each argument."""
    return {name: text for names, text in entries.items() for name in names.split()}


@dataclass(frozen=True)
class _Translator:
    """The translation, with one method for each topic. The methods add their errors and notices to `diagnostics`."""

    args: GRPOConfig
    diagnostics: Diagnostics

    def sampling_settings(self) -> dict[str, Any]:
        """Return the settings for prompts, sampling, rewards, evaluation and checkpoints."""
        args = self.args
        if args.max_completion_length is None:
            self._refuse("max_completion_length", "rollgrove needs a limit to plan its memory. Set one.")
        if args.data_seed not in (None, args.seed):
            self._refuse("data_seed", "rollgrove uses seed for both the data order and sampling. Remove data_seed.")

        sampling = {"temperature": args.temperature, "top_p": args.top_p, "top_k": max(0, args.top_k or 0) or None}
        return {
            "seed": args.seed,
            "data.shuffle": bool(args.shuffle_dataset),
            "data.max_prompt_tokens": args.max_prompt_length or _NO_LIMIT,
            "data.overlong": "cut_left",
            "rollout.samples_per_prompt": args.num_generations,
            "rollout.max_new_tokens": self._max_new_tokens,
            **{f"rollout.{key}": value for key, value in sampling.items()},
            **{f"eval.{key}": value for key, value in sampling.items()},
            "eval.samples_per_prompt": args.num_generations_eval or args.num_generations,
            "eval.at_start": args.eval_on_start,
            # As in TRL, reward functions run in the script's process, and the first exception stops the run.
            "reward.workers": 0,
            "reward.timeout_s": _TIMEOUT_SECONDS,
            "reward.max_failure_rate": 0.0,
            # The script's callbacks decide when to evaluate and save, so the run's own intervals are off.
            "eval.every": 0,
            "checkpoint.every": 0,
            "checkpoint.minutes": None,
            "checkpoint.keep": 1,
        }

    def episode_settings(self) -> dict[str, Any]:
        max_iterations = self.args.max_tool_calling_iterations
        return {
            # Every turn has at least one token, so allowing as many turns as tokens means no limit on the turns.
            "episode.max_turns": self._max_new_tokens if max_iterations is None else max_iterations + 1,
            "episode.max_observation_tokens": max(self._max_new_tokens, _MIN_OBSERVATION_TOKENS),
            "episode.timeout_s": _TIMEOUT_SECONDS,
        }

    def algorithm_settings(self) -> dict[str, Any]:
        args = self.args
        algorithm = self._advantage()
        algorithm["aggregation"] = self._look_up("loss_type", _AGGREGATIONS)
        algorithm["entropy_coef"] = args.entropy_coef
        algorithm["mask_truncated"] = args.mask_truncated_completions
        algorithm |= self._loss_and_clipping()
        algorithm |= self._importance_sampling_correction()
        if args.off_policy_mask_threshold is not None:
            algorithm |= {"reject_by": "opsm", "reject_above": args.off_policy_mask_threshold}
        if args.beta:
            algorithm["kl_coef"] = args.beta
            algorithm["kl_estimator"] = "k3_weighted" if args.use_bias_correction_kl else "k3"

        if args.entropy_coef and algorithm["aggregation"] != "token-mean":
            self._refuse(
                "entropy_coef",
                "rollgrove averages the entropy bonus like the loss, while TRL always averages it over tokens. Use "
                "loss_type='dapo'.",
            )
        if args.router_aux_loss_coef:
            self._refuse("router_aux_loss_coef", "rollgrove has no auxiliary loss for MoE routers. Set it to 0.")
        return {f"algorithm.{key}": value for key, value in algorithm.items()}

    def training_settings(self, sizes: BatchSizes, num_rows: int) -> dict[str, Any]:
        """Return the settings for the length of the run, the batch sizes and the optimizer."""
        args = self.args
        if args.max_steps > 0:
            total_trl_steps = args.max_steps
            steps = math.ceil(args.max_steps / sizes.trl_steps_per_step)
            if steps * sizes.trl_steps_per_step - args.max_steps >= 1:
                self.diagnostics.notices.append(
                    f"max_steps is {args.max_steps}, which ends within a generation batch. It is rounded up to "
                    f"{pluralize(steps, 'whole step')}, with one generation batch in each."
                )
        else:
            steps = math.ceil(args.num_train_epochs * max(1, num_rows // sizes.prompts_per_step))
            total_trl_steps = math.ceil(steps * sizes.trl_steps_per_step)

        optimizer = self._look_up("optim", {name: name for name in (*_ADAMW, *_LOW_MEMORY_ADAMW)})
        if optimizer not in _ADAMW:
            self.diagnostics.notices.append(f"optim is {optimizer}, which runs as plain AdamW, with its state in fp32.")
        return {
            "data.drop_last": True,
            "train.steps": steps,
            "train.prompts_per_step": sizes.prompts_per_step,
            "train.prompts_per_update": sizes.prompts_per_update,
            "train.passes": sizes.passes,
            "train.betas": [args.adam_beta1, args.adam_beta2],
            "train.weight_decay": args.weight_decay,
            "train.max_grad_norm": args.max_grad_norm or None,
            **self._learning_rate_schedule(sizes, total_trl_steps),
        }

    def hardware_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the device, precision and rollout engine. `settings` are those that were translated so far."""
        args = self.args
        hardware = {
            "model.device": "cpu" if args.use_cpu else "auto",
            "model.precision": "fp32" if args.bf16 is False and not args.fp16 else "auto",
            "model.trust_remote_code": args.trust_remote_code,
        }
        overrides = args.rollgrove if isinstance(args.rollgrove, dict) else {}
        if not args.use_vllm or "rollout.engine" in overrides:
            return hardware

        num_gpus = 0 if args.use_cpu else count_gpus()
        reason = why_vllm_is_unusable(settings, num_gpus, overrides)
        if reason:
            self.diagnostics.notices.append(f"the built-in sampler is used in place of vLLM, because {reason}.")
            return hardware | {"rollout.engine": "builtin"}
        return hardware | {"rollout.engine": "vllm"}

    def tracker_settings(self) -> dict[str, Any]:
        args = self.args
        names = [args.report_to] if isinstance(args.report_to, str) else list(args.report_to or ())
        if "all" in names:
            names = [name for name in get_args(TrackerName) if extras.is_installed(name)]
        names = [name for name in names if name != "none"]
        return {
            "log.trackers": usable_trackers(names, self.diagnostics.notices.append),
            "log.project": args.project if "project" in _non_default_arguments(args) else None,
            "log.name": args.run_name or None,
        }

    def best_model_settings(self) -> dict[str, Any]:
        args = self.args
        rule = args.best_model_metric
        if rule and rule.name.endswith("loss"):
            self._refuse(
                "metric_for_best_model",
                "rollgrove computes no loss in an evaluation. Set it to 'reward'. ('loss' is its default under "
                "load_best_model_at_end.)",
            )
        if not args.keeps_best_model:
            return {}

        argument = "load_best_model_at_end" if args.load_best_model_at_end else "save_strategy"
        if args.eval_strategy == "no":
            self._refuse(argument, "eval_strategy is 'no', so no steps can be compared. Set it to 'steps' or 'epoch'.")
        if rule is None:
            self._refuse(argument, "metric_for_best_model is not set. Set it, for example to 'reward'.")
            return {}
        return {"checkpoint.keep_best": str(replace(rule, name=RUN_METRIC_PREFIX + rule.name.removeprefix("eval_")))}

    def check_other_arguments(self) -> None:
        """Check the arguments that set no config key. Each one that is not at its default is listed or refused."""
        self._look_up("save_strategy", dict.fromkeys(("steps", "epoch", "best", "no")))
        self._look_up("hub_strategy", dict.fromkeys(("every_save", "end")))

        unread = self._unread_arguments()
        handled = {*_by_argument(table.TRANSLATED), *table.LOGGING.split()}.difference(unread)
        remaining = [name for name in _non_default_arguments(self.args) if name not in handled]
        ignored_tables = (
            (table.PLACEMENT, "ignored, because rollgrove chooses hardware and memory settings for this machine"),
            (" ".join([table.IGNORED, *unread]), "ignored, because they have no effect in this run"),
        )
        for names, explanation in ignored_tables:
            ignored = [name for name in remaining if name in names.split()]
            if ignored:
                self.diagnostics.notices.append(f"these arguments are {explanation}: {', '.join(ignored)}")
                remaining = [name for name in remaining if name not in ignored]

        reasons = _by_argument(table.UNSUPPORTED)
        for name in remaining:
            reason = reasons.get(name, "rollgrove has no such feature")
            self._refuse(name, f"that is not supported: {reason}. Remove the argument.")

    @property
    def _max_new_tokens(self) -> int:
        # A missing limit is refused. The value 1 only lets the translation go on to find further errors.
        return self.args.max_completion_length or 1

    def _unread_arguments(self) -> list[str]:
        """Return the translated arguments that TRL does not read with this loss and this advantage."""
        names = ["sapo_temperature_pos", "sapo_temperature_neg"]
        if self.args.loss_type == "sapo":
            names = ["epsilon", "epsilon_high", "delta"]
        if self.args.multi_objective_aggregation == "normalize_then_sum":
            names.append("scale_rewards")
        return names

    def _advantage(self) -> dict[str, Any]:
        """Return the `algorithm` keys for the advantage estimator."""
        if self._look_up("multi_objective_aggregation", _ADVANTAGES) == "gdpo":
            return {"advantage": "gdpo", "advantage_eps": _TRL_ADVANTAGE_EPS}
        scale = self._look_up("scale_rewards", _ADVANTAGE_SCALES)
        if scale == "none":
            return {"advantage_scale": scale}
        return {"advantage_scale": scale, "advantage_eps": _TRL_ADVANTAGE_EPS}

    def _loss_and_clipping(self) -> dict[str, Any]:
        """Return the `algorithm` keys for the policy loss and its clip range."""
        args = self.args
        is_sequence_level = self._look_up("importance_sampling_level", {"token": False, "sequence": True})
        if is_sequence_level and args.loss_type in ("cispo", "sapo"):
            self._refuse("importance_sampling_level", f"{args.loss_type} uses one ratio for each token. Use 'token'.")
        if args.loss_type == "sapo":
            return {
                "loss": "sapo",
                "sapo_tau_pos": args.sapo_temperature_pos,
                "sapo_tau_neg": args.sapo_temperature_neg,
            }
        if args.loss_type == "cispo":
            # For cispo, TRL's epsilon_high is the largest ratio. rollgrove's largest ratio is 1 + clip_high.
            max_ratio = _DEFAULT_CISPO_CAP if args.epsilon_high is None else args.epsilon_high
            if max_ratio <= 1:
                self._refuse("epsilon_high", "with cispo it is the largest ratio. Set it above 1, for example to 5.")
            return {"loss": "cispo", "clip_low": 1.0, "clip_high": max_ratio - 1 if max_ratio > 1 else 1.0}

        clip_high = args.epsilon if args.epsilon_high is None else args.epsilon_high
        loss = "gspo" if is_sequence_level else "clipped"
        clipping = {"loss": loss, "clip_low": min(1.0, args.epsilon), "clip_high": clip_high}
        if args.delta is not None and (is_sequence_level or args.delta < 1 + clip_high):
            self._refuse("delta", "it must be at least 1 + epsilon_high, and needs importance_sampling_level='token'.")
            return clipping
        return clipping | {"dual_clip": args.delta}

    def _importance_sampling_correction(self) -> dict[str, Any]:
        """Return the `algorithm` keys that correct for the log-prob mismatch between inference and training."""
        args = self.args
        if not (args.use_vllm and args.vllm_importance_sampling_correction):
            return {"importance": "none"}
        level, method = self._look_up("vllm_importance_sampling_mode", _IMPORTANCE_SAMPLING_MODES)
        return {
            "importance": method,
            "importance_level": level,
            "importance_min": args.vllm_importance_sampling_clip_min or 0.0,
            "importance_max": args.vllm_importance_sampling_cap or args.vllm_importance_sampling_clip_max or _NO_LIMIT,
        }

    def _learning_rate_schedule(self, sizes: BatchSizes, total_trl_steps: int) -> dict[str, Any]:
        args = self.args
        scheduler = _enum_value(args.lr_scheduler_type)
        warmup = args.warmup_steps or args.warmup_ratio or 0
        if scheduler == "constant":
            warmup_trl_steps = 0
            if warmup:
                self.diagnostics.notices.append(
                    "as in TRL, lr_scheduler_type='constant' ignores the warm-up. Use 'constant_with_warmup' to get it."
                )
        elif warmup >= 1:
            warmup_trl_steps = int(warmup)
        else:  # a value below 1 is a fraction of the run
            warmup_trl_steps = math.ceil(total_trl_steps * warmup)

        kwargs = dict(args.lr_scheduler_kwargs) if isinstance(args.lr_scheduler_kwargs, dict) else {}
        min_lr_ratio = 0.0
        if scheduler == "cosine_with_min_lr":
            min_lr = kwargs.pop("min_lr", None)
            min_lr_rate = kwargs.pop("min_lr_rate", None)
            if min_lr is not None and min_lr_rate:
                self._refuse("lr_scheduler_kwargs", "min_lr and min_lr_rate set the same minimum. Remove one of them.")
            min_lr_ratio = min_lr_rate or (min_lr or 0) / (args.learning_rate or 1)
        # num_cycles=0.5 is the default of `transformers`, so it changes nothing.
        if any(value is not None and (name, value) != ("num_cycles", 0.5) for name, value in kwargs.items()):
            self._refuse("lr_scheduler_kwargs", "it can only set min_lr or min_lr_rate, for cosine_with_min_lr.")
        return {
            "train.lr": args.learning_rate,
            "train.schedule": self._look_up("lr_scheduler_type", _SCHEDULES),
            "train.schedule_by": "update",
            "train.warmup_steps": math.ceil(warmup_trl_steps * sizes.updates_per_step / sizes.trl_steps_per_step),
            "train.min_lr_ratio": min_lr_ratio,
        }

    def _look_up(self, name: str, choices: Mapping[str, T]) -> T:
        """Return the translation of an argument's value. Refuse an unknown value, and go on with the first choice."""
        value = str(_enum_value(getattr(self.args, name))).lower()
        if value in choices:
            return choices[value]
        self._refuse(name, f"that is not supported.{did_you_mean(value, choices)} Use one of {', '.join(choices)}.")
        return next(iter(choices.values()))

    def _refuse(self, name: str, reason: str) -> None:
        """Record the error "<name> is <value>, but <reason>"."""
        value = _enum_value(getattr(self.args, name))
        self.diagnostics.refusals.append(f"{name} is {excerpt(value, 100)}, but {reason}")


def _enum_value(value: Any) -> Any:
    """Return the string of an argument that TrainingArguments has turned into an enum, and any other value as it is."""
    return getattr(value, "value", value)
