"""`rollgrove.export`: make a Hugging Face folder from a checkpoint. The run's folder is only read."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from rollgrove.api.run_model import TOKENIZER_FOLDER, RunModel, find_run_model, read_run_config
from rollgrove.checkpoint.checkpoint_model import CheckpointModel
from rollgrove.checkpoint.conversion import convert_to_adapter, convert_to_model
from rollgrove.checkpoint.export import end_of_turn_warning
from rollgrove.checkpoint.open_checkpoint import OpenCheckpoint
from rollgrove.checkpoint.rounding import EXPORT_DTYPES
from rollgrove.config import Config
from rollgrove.errors import InputError
from rollgrove.model.loading.model_class import auto_class
from rollgrove.model.loading.weight_files import find_weight_files
from rollgrove.model.loading.weight_names import persistent_buffers
from rollgrove.runs.folder import Checkpoint, RunFolder
from rollgrove.runs.model_card import ExportedFiles, model_card
from rollgrove.runs.new_output import check_new_output, new_output
from rollgrove.runs.references import require_run
from rollgrove.utils.logs import log_phase
from rollgrove.utils.runtime import Runtime
from rollgrove.utils.text import excerpt, format_bytes, print_text

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS_TO_OPEN = 5
# A smaller size is probably a number of megabytes or gigabytes without its unit.
_MIN_SHARD_BYTES = 1000
_QLORA_WARNING = (
    "the adapter was trained on a 4-bit base model. To get the trained policy, load the base model in NF4 with a block "
    "size of 64, or export the merged model."
)


@dataclass(frozen=True)
class Export:
    """The result of `export`. It can be used wherever the path of its folder can."""

    path: Path
    run: Path
    step: int
    kind: str
    """`model` after full fine-tuning. Under LoRA, `merged` or `adapter`."""
    dtype: str
    files: list[str]
    """The folder's files, by their paths in it."""
    bytes: int
    """The total size of the files."""
    warnings: list[str]

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        """`from_pretrained` takes the `str` of a path."""
        return str(self.path)

    def as_json(self) -> dict[str, Any]:
        """Return the output of `rollgrove export --json`."""
        return asdict(self) | {"path": str(self.path), "run": str(self.run)}


@dataclass(frozen=True)
class _Options:
    kind: str
    dtype: str
    shard_bytes: int | None
    base_model: str | None


def export(
    run: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    merged: bool | None = None,
    max_shard_size: int | str | None = None,
    base_model: str | os.PathLike[str] | None = None,
) -> Export:
    """Write a checkpoint as a folder that `transformers` or `peft` loads.

    Args:
        run: `RUN` for the newest checkpoint of a run, `RUN:STEP`, `RUN:best`, or the folder of a checkpoint.
        output: A new or empty folder.
        dtype: `bf16`, `fp16` or `fp32`. Default: the run's `model.export_dtype`, and fp32 for an adapter.
        merged: Under LoRA, whether to write the merged model or the adapter. Default: the run's `model.lora.merge`.
        max_shard_size: The size limit for a weight file, in bytes or as text such as `5GB`. Default: 1 GiB.
        base_model: The model that the run started from, if it has moved or was a Python object.

    Raises:
        InputError: The run, the step, the base model or an option is wrong, or `output` exists.
        RunError: The folder can't be written, or a weight is too large for fp16.
        Interrupted: A signal stopped the export.
    """
    run_folder = require_run(run).run
    path = check_new_output(output)
    _check_outside_run_files(path, run_folder)
    config = read_run_config(run_folder)
    options = _check_options(config, dtype, merged, max_shard_size, base_model)

    # The runtime turns a signal into an exception, so that the unfinished folder is removed.
    runtime = Runtime()
    result = runtime.run(runtime.compute(partial(_export_checkpoint, run, run_folder, config, path, options)))
    for warning in result.warnings:
        print_text(f"warning: {warning}", error=True)
    subject = {"model": "the model", "merged": "the merged model", "adapter": "the LoRA adapter"}[result.kind]
    print_text(f"Exported {subject} of step {result.step} to {path} ({result.dtype}, {format_bytes(result.bytes)}).")
    return result


def _check_outside_run_files(path: Path, run: RunFolder) -> None:
    for name in ("model", "adapter", "checkpoints", "rollouts", "eval", TOKENIZER_FOLDER):
        if path.is_relative_to(run.path.resolve() / name):
            raise InputError(f"{path} belongs to the run, which may replace or delete it. Name another folder.")


def _check_options(
    config: Config,
    dtype: str | None,
    merged: bool | None,
    max_shard_size: int | str | None,
    base_model: str | os.PathLike[str] | None,
) -> _Options:
    lora = config.model.lora
    if lora is None and merged is not None:
        raise InputError(
            "the run has trained all weights, and has no LoRA adapter. Leave out --adapter and --merged (merged= in "
            "Python)."
        )
    kind = "model"
    if lora:
        is_merged = lora.merge if merged is None else merged
        kind = "merged" if is_merged else "adapter"

    if dtype is None:
        dtype = "fp32" if kind == "adapter" else config.model.export_dtype
    if dtype not in EXPORT_DTYPES:
        raise InputError(f"the dtype is {excerpt(dtype)}. Use bf16, fp16 or fp32.")
    if kind == "adapter" and max_shard_size is not None:
        raise InputError("an adapter is always one file. Leave out the shard size, or export the merged model.")

    base_path = None
    if base_model is not None:
        base_path = os.path.expanduser(base_model)  # noqa: PTH111
        if os.path.isdir(base_path):  # noqa: PTH112 (unlike Path.is_dir, it never raises)
            base_path = str(Path(base_path).absolute())
        if not find_weight_files(base_path, download=True):
            raise InputError(f"the base model is {base_path}, but no folder or hub model of that name has weights.")
    return _Options(kind, dtype, _parse_shard_size(max_shard_size), base_path)


def _parse_shard_size(size: int | str | None) -> int | None:
    if size is None:
        return None
    try:
        num_bytes = int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        num_bytes = 0
    if num_bytes < _MIN_SHARD_BYTES:
        raise InputError(f"the shard size is {excerpt(size)}. Give a size of at least 1KB with its unit, such as 5GB.")
    return num_bytes


def _export_checkpoint(
    name: str | os.PathLike[str], run: RunFolder, config: Config, path: Path, options: _Options
) -> Export:
    checkpoint, open_checkpoint = _open_checkpoint(name)
    with open_checkpoint:
        run_model = find_run_model(run, config, options.base_model)
        weights = CheckpointModel(open_checkpoint, run_model.base, run_model.adapter)
        warnings = [*checkpoint.notices, *run_model.warnings, *_check_base_model(run_model, weights, options)]
        with log_phase(logger, f"export of step {checkpoint.step}"), new_output(path) as folder:
            usage_warnings = _write_files(folder, run_model, weights, options)
            card = model_card(run, config, checkpoint, _describe(run_model, options, usage_warnings))
            (folder / "README.md").write_text(card, "utf-8")
            sizes = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    warnings += usage_warnings
    total_bytes = sum(sizes.values())
    return Export(path, run.path, checkpoint.step, options.kind, options.dtype, sorted(sizes), total_bytes, warnings)


def _open_checkpoint(name: str | os.PathLike[str]) -> tuple[Checkpoint, OpenCheckpoint]:
    """Open and verify the checkpoint. If a running run deletes it meanwhile, look the name up again."""
    for _ in range(_MAX_ATTEMPTS_TO_OPEN):
        reference = require_run(name)
        steps = reference.run.list_steps("checkpoints")
        try:
            checkpoint = reference.checkpoint()
            if all(path.exists() for path, _ in checkpoint.skipped):  # a deleted checkpoint looks damaged
                return checkpoint, OpenCheckpoint(checkpoint.path)
        except InputError:
            if reference.run.list_steps("checkpoints") == steps:
                raise
        logger.info("the run has changed its checkpoints, so %s is looked up again", name)
    raise InputError(
        f"{reference.run.path} deletes its checkpoints faster than they can be verified. Raise checkpoint.keep or "
        "checkpoint.every, or export the run when it has stopped."
    )


def _check_base_model(run_model: RunModel, weights: CheckpointModel, options: _Options) -> list[str]:
    """Verify the base model before anything is written. Return the warnings about it."""
    base_path = run_model.base.path
    if options.kind == "adapter":
        # The adapter is right in any case, so its base model is not downloaded, and a wrong one is only a warning.
        if base_path and not Path(base_path).is_absolute() and not find_weight_files(base_path, download=False):
            return []
        try:
            weights.verify_base()
        except InputError as error:
            return [f"the adapter works only with its base model, which could not be verified: {error}"]
        return []

    weights.verify_base()
    needs_base = weights.frozen_names or persistent_buffers(weights.plain_model) or not run_model.has_saved_files
    if options.base_model and not (needs_base or weights.stored_layout.unused_weights):
        return ["the base model that you gave was not read, because the run has all weights and files itself."]
    return []


def _write_files(folder: Path, run_model: RunModel, weights: CheckpointModel, options: _Options) -> list[str]:
    """Write everything but the model card. Return the warnings for those who use the model."""
    source = run_model.source
    dtype = EXPORT_DTYPES[options.dtype]
    source.export_auxiliary_files(source.meta_model, folder)
    warnings = [end_of_turn_warning(source.end_of_turn_text)]
    if options.kind == "adapter":
        rounding = convert_to_adapter(weights, folder, dtype, with_embeddings=source.has_own_embeddings)
        if run_model.adapter and run_model.adapter.settings.quantize:
            warnings.append(_QLORA_WARNING)
    else:
        rounding = convert_to_model(weights, folder, dtype, options.shard_bytes)
    warnings.append(rounding.warning(options.dtype, advice="export it in fp32."))
    return [warning for warning in warnings if warning]


def _describe(run_model: RunModel, options: _Options, warnings: Sequence[str]) -> ExportedFiles:
    source = run_model.source
    lora = None
    if run_model.adapter:
        peft_config = run_model.adapter.config
        targets = peft_config.target_modules
        lora = {
            "rank": peft_config.r,
            "alpha": peft_config.lora_alpha,
            "targets": targets if isinstance(targets, str) else sorted(targets),
            "modules_to_save": peft_config.modules_to_save,
            "quantize": run_model.adapter.settings.quantize,
        }
    stop_tokens = [str(source.tokenizer.decode([token])) for token in sorted(source.stop_ids)]
    loader = auto_class(source.config, source.trust_remote_code)
    return ExportedFiles(options.kind, options.dtype, run_model.base.path, lora, stop_tokens, warnings, loader.__name__)
