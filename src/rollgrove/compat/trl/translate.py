"""From a GRPOConfig to our settings."""

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar, get_args

from rollgrove.compat.diagnostics import Diagnostics
from rollgrove.compat.machine import count_gpus, usable_trackers, vllm_obstacle
from rollgrove.compat.trl import table
from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.compat.trl.rounds import Rounds, read_rounds
from rollgrove.config.schema import TrackerName
from rollgrove.utils import extras
from rollgrove.utils.text import did_you_mean, excerpt, pluralize

T = TypeVar("T")

_AGGREGATIONS = {
    "dapo": "token-mean",
    "bnpo": "token-mean",
    "cispo": "token-mean",
    "grpo": "seq-mean-token-mean",
    "dr_grpo": "seq-mean-token-sum-norm",
    "luspo": "seq-mean-token-sum",
}
_SCALES = {"group": "group", "batch": "batch", "none": "none", "true": "group", "false": "none"}
_SCHEDULES = {"linear": "linear", "cosine": "cosine", "cosine_with_min_lr": "cosine"}
_SCHEDULES |= {"constant": "constant", "constant_with_warmup": "constant"}
_CORRECTIONS = {f"{level}_{how}": (level, how) for level in ("sequence", "token") for how in ("mask", "truncate")}
_ADAMW = ("adamw_torch", "adamw_torch_fused")
_SMALLER_ADAMW = ("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit", "paged_adamw_32bit")
_NO_LIMIT = 10**9
# TRL waits for a program's functions for ever, and stops at the first that raises.
_PATIENCE_SECONDS = 3600.0
# An environment's opening text has to fit, as well as what tools return.
_MIN_OBSERVATION_TOKENS = 1024


@dataclass(frozen=True)
class Translation:
    settings: dict[str, Any]
    rounds: Rounds
    diagnostics: Diagnostics


def translate(args: GRPOConfig, rows: int, *, episodes: bool) -> Translation:
    diagnostics = Diagnostics({name: text for names, text in table.TRANSLATED.items() for name in names.split()})
    reader, rounds = _Reader(args, diagnostics), read_rounds(args, diagnostics)
    settings = reader.sampling(episodes) | reader.algorithm() | reader.training(rounds, rows)
    settings |= reader.machine(settings) | reader.trackers()
    reader.check_the_rest()
    return Translation(settings, rounds, diagnostics)


def warn_of_logging(args: GRPOConfig) -> None:
    if names := [name for name in _changed(args) if name in table.LOGGING.split()]:
        warnings.warn(
            f"{', '.join(names)}: no effect here. Metrics and completions are in the run folder, under "
            f"{os.path.join(args.output_dir or '', 'rollgrove')}.",  # noqa: PTH118
            stacklevel=3,
        )


def _changed(args: GRPOConfig) -> list[str]:
    defaults = GRPOConfig(use_cpu=args.use_cpu)
    values = ((each.name, getattr(args, each.name), getattr(defaults, each.name)) for each in fields(GRPOConfig))
    return [name for name, value, default in values if value != default and (value or default)]


@dataclass(frozen=True)
class _Reader:
    args: GRPOConfig
    diagnostics: Diagnostics

    def sampling(self, episodes: bool) -> dict[str, Any]:
        args = self.args
        if args.max_completion_length is None:
            self._refuse("max_completion_length", "memory is planned from it. Set a limit.")
        if args.data_seed not in (None, args.seed):
            self._refuse("data_seed", "one seed decides the order and the samples. Remove it.")
        limit = args.max_completion_length or 1
        distribution = {"temperature": args.temperature, "top_p": args.top_p, "top_k": max(0, args.top_k or 0) or None}
        settings = {
            "seed": args.seed,
            "data.shuffle": bool(args.shuffle_dataset),
            "data.max_prompt_tokens": args.max_prompt_length or _NO_LIMIT,
            "data.overlong": "cut_left",
            "rollout.samples_per_prompt": args.num_generations,
            "rollout.max_new_tokens": limit,
            **{f"{section}.{key}": value for section in ("rollout", "eval") for key, value in distribution.items()},
            "eval.samples_per_prompt": args.num_generations_eval or args.num_generations,
            "eval.at_start": args.eval_on_start,
            "reward.workers": 0,
            "reward.timeout_s": _PATIENCE_SECONDS,
            "reward.max_failure_rate": 0.0,
            # The program's callbacks say when.
            "eval.every": 0,
            "checkpoint.every": 0,
            "checkpoint.minutes": None,
            "checkpoint.keep": 1,
        }
        if not episodes:
            return settings
        calls = args.max_tool_calling_iterations
        return settings | {
            "episode.max_turns": limit if calls is None else calls + 1,
            "episode.max_observation_tokens": max(limit, _MIN_OBSERVATION_TOKENS),
            "episode.timeout_s": _PATIENCE_SECONDS,
        }

    def algorithm(self) -> dict[str, Any]:
        args, scale = self.args, self._choice("scale_rewards", _SCALES)
        parts: dict[str, Any] = {
            "advantage_scale": scale,
            **({} if scale == "none" else {"advantage_eps": 1e-4}),
            "aggregation": self._choice("loss_type", _AGGREGATIONS),
            "entropy_coef": args.entropy_coef,
            "mask_truncated": args.mask_truncated_completions,
            **self._clipping(),
            **self._correction(),
        }
        if args.beta:
            parts |= {"kl_coef": args.beta, "kl_estimator": "k3_weighted" if args.use_bias_correction_kl else "k3"}
        if args.entropy_coef and parts["aggregation"] != "token-mean":
            self._refuse("entropy_coef", "the bonus is averaged as the loss is, not over tokens. Use loss_type='dapo'.")
        if args.router_aux_loss_coef:
            self._refuse("router_aux_loss_coef", "there is no loss for the routers. Set it to 0.")
        return {f"algorithm.{key}": value for key, value in parts.items()}

    def training(self, rounds: Rounds, rows: int) -> dict[str, Any]:
        args = self.args
        if args.max_steps > 0:
            steps = math.ceil(args.max_steps / rounds.pace)
            if steps * rounds.pace - args.max_steps >= 1:
                self.diagnostics.notices.append(
                    f"max_steps is {args.max_steps}, rounded up to {pluralize(steps, 'whole round')} of generation."
                )
        else:
            steps = math.ceil(args.num_train_epochs * max(1, rows // rounds.prompts))
        if (optimizer := self._choice("optim", {name: name for name in (*_ADAMW, *_SMALLER_ADAMW)})) not in _ADAMW:
            self.diagnostics.notices.append(f"optim is {optimizer}, which runs as plain AdamW, with its state in fp32.")
        return {
            "data.drop_last": True,
            "train.steps": steps,
            "train.prompts_per_step": rounds.prompts,
            "train.prompts_per_update": rounds.prompts_per_update,
            "train.passes": rounds.passes,
            "train.betas": [args.adam_beta1, args.adam_beta2],
            "train.weight_decay": args.weight_decay,
            "train.max_grad_norm": args.max_grad_norm or None,
            **self._schedule(rounds, args.max_steps if args.max_steps > 0 else math.ceil(steps * rounds.pace)),
        }

    def machine(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        args = self.args
        machine = {
            "model.device": "cpu" if args.use_cpu else "auto",
            "model.precision": "fp32" if args.bf16 is False and not args.fp16 else "auto",
            "model.trust_remote_code": args.trust_remote_code,
        }
        chosen = args.rollgrove if isinstance(args.rollgrove, dict) else {}
        if not args.use_vllm or "rollout.engine" in chosen:
            return machine
        if obstacle := vllm_obstacle(settings, 0 if args.use_cpu else count_gpus(), chosen):
            self.diagnostics.notices.append(f"the built-in sampler takes the place of vLLM, since {obstacle}.")
        return machine | {"rollout.engine": "builtin" if obstacle else "vllm"}

    def trackers(self) -> dict[str, Any]:
        args = self.args
        names = [args.report_to] if isinstance(args.report_to, str) else list(args.report_to or ())
        names = list(filter(extras.is_installed, get_args(TrackerName))) if "all" in names else names
        return {
            "log.trackers": usable_trackers(
                (name for name in names if name != "none"), self.diagnostics.notices.append
            ),
            "log.project": args.project if "project" in _changed(args) else None,
            "log.name": args.run_name or None,
        }

    def check_the_rest(self) -> None:
        self._choice("save_strategy", dict.fromkeys(("steps", "epoch", "no")))
        self._choice("hub_strategy", dict.fromkeys(("every_save", "end")))
        if (self.args.metric_for_best_model or "").endswith("loss"):
            self._refuse("metric_for_best_model", "an evaluation computes no loss. Use 'reward'.")
        reasons = {name: why for names, why in table.UNSUPPORTED.items() for name in names.split()}
        changed = [
            name for name in _changed(self.args) if name not in (*self.diagnostics.origins, *table.LOGGING.split())
        ]
        for names, what in ((table.PLACEMENT, "placement only, fitted to this machine"), (table.INERT, "inert")):
            if found := [name for name in changed if name in names.split()]:
                self.diagnostics.notices.append(f"{what}: {', '.join(found)}")
                changed = [name for name in changed if name not in found]
        for name in changed:
            self._refuse(name, f"that can't be honoured: {reasons.get(name, 'there is no such feature')}. Remove it.")

    def _clipping(self) -> dict[str, Any]:
        args = self.args
        by_sequence = self._choice("importance_sampling_level", {"token": False, "sequence": True})
        if args.loss_type == "cispo":
            if by_sequence:
                self._refuse("importance_sampling_level", "cispo has a ratio for each token. Use 'token'.")
            if (cap := 5.0 if args.epsilon_high is None else args.epsilon_high) <= 1:
                self._refuse("epsilon_high", "under cispo it caps the ratio itself. Set it above 1, as to 5.")
            return {"loss": "cispo", "clip_low": 1.0, "clip_high": cap - 1 if cap > 1 else 1.0}
        high = args.epsilon if args.epsilon_high is None else args.epsilon_high
        parts = {"loss": "gspo" if by_sequence else "clipped", "clip_low": min(1.0, args.epsilon), "clip_high": high}
        if args.delta is not None and (by_sequence or args.delta < 1 + high):
            self._refuse("delta", "it works only above 1 + epsilon_high, with a ratio for each token.")
            return parts
        return parts | {"dual_clip": args.delta}

    def _correction(self) -> dict[str, Any]:
        args = self.args
        if not (args.use_vllm and args.vllm_importance_sampling_correction):
            return {"importance": "none"}
        level, how = self._choice("vllm_importance_sampling_mode", _CORRECTIONS)
        high = args.vllm_importance_sampling_cap or args.vllm_importance_sampling_clip_max or _NO_LIMIT
        low = args.vllm_importance_sampling_clip_min or 0.0
        return {"importance": how, "importance_level": level, "importance_min": low, "importance_max": high}

    def _schedule(self, rounds: Rounds, total: int) -> dict[str, Any]:
        """`total` is in TRL's updates."""
        args, kind = self.args, _plain(self.args.lr_scheduler_type)
        warmup = args.warmup_steps or args.warmup_ratio or 0
        if warmup and kind == "constant":
            self.diagnostics.notices.append("as in TRL, a constant rate has no warm-up. constant_with_warmup has one.")
        warmup = 0 if kind == "constant" else int(warmup) if warmup >= 1 else math.ceil(total * warmup)
        options = dict(args.lr_scheduler_kwargs) if isinstance(args.lr_scheduler_kwargs, dict) else {}
        floor = 0.0
        if kind == "cosine_with_min_lr":
            floor = options.pop("min_lr_rate", None) or (options.pop("min_lr", None) or 0) / (args.learning_rate or 1)
        if any(value is not None and (name, value) != ("num_cycles", 0.5) for name, value in options.items()):
            self._refuse("lr_scheduler_kwargs", "only min_lr or min_lr_rate of cosine_with_min_lr can be set.")
        return {
            "train.lr": args.learning_rate,
            "train.schedule": self._choice("lr_scheduler_type", _SCHEDULES),
            "train.schedule_by": "update",
            "train.warmup_steps": math.ceil(warmup * rounds.updates / rounds.pace),
            "train.min_lr_ratio": floor,
        }

    def _choice(self, name: str, meanings: Mapping[str, T]) -> T:
        if (value := str(_plain(getattr(self.args, name))).lower()) not in meanings:
            self._refuse(name, f"that can't be honoured.{did_you_mean(value, meanings)} Use {', '.join(meanings)}.")
        return meanings.get(value, next(iter(meanings.values())))

    def _refuse(self, name: str, why: str) -> None:
        self.diagnostics.refusals.append(f"{name} is {excerpt(_plain(getattr(self.args, name)), 100)}, but {why}")


def _plain(value: Any) -> Any:
    """TrainingArguments turns some names into enums."""
    return getattr(value, "value", value)
