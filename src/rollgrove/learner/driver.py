"""The learner as the training loop sees it. The driver splits the work across the ranks, and does all file access.

A fingerprint is a few values from each weight, for a cheap comparison of models. Each checkpoint stores two: `origin`
for the initial model, and `fingerprint` for the trained one. It also stores one for each of the run's other models,
such as `origin_teacher`. `compute` runs a blocking function outside the event loop.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rollgrove.checkpoint.export import Exporter
from rollgrove.checkpoint.rounding import EXPORT_DTYPES
from rollgrove.checkpoint.state import FILE_BYTES, CheckpointReader, is_critic_state, write_tensors
from rollgrove.errors import InputError
from rollgrove.learner.batching import MicroBatcher
from rollgrove.learner.frozen import FROZEN_COLUMNS
from rollgrove.learner.metrics import learner_metrics
from rollgrove.learner.models import LearnerSpec
from rollgrove.learner.worker import LearnerWorker
from rollgrove.learner.worker_group import WorkerGroup
from rollgrove.model.loading.initial_model import InitialModel
from rollgrove.model.loading.other_models import KEYS, Role
from rollgrove.model.weights import Dtypes, WeightBucket, fingerprint, split_into_buckets
from rollgrove.types import Column, Metrics, StepParams, TrainSample
from rollgrove.utils.checksums import Checksums, FileChecksum
from rollgrove.utils.images import PromptImages
from rollgrove.utils.runtime import ComputeFn


class LearnerDriver:
    """Implements `Learner`, and `WeightSource` for weight syncs and exports."""

    def __init__(
        self,
        worker_group: WorkerGroup,
        spec: LearnerSpec,
        initial_model: InitialModel,
        compute: ComputeFn,
        other_models: Mapping[Role, InitialModel] | None = None,
        inherited_checkpoint: Path | None = None,
    ) -> None:
        """`inherited_checkpoint` is a branch's copy of its parent's checkpoint."""
        self._spec = spec
        self._other_models = other_models or {}
        self._inherited_checkpoint = inherited_checkpoint
        self._worker_group = worker_group
        self._initial_model = initial_model
        self._compute = compute
        self._config = spec.config
        self._algorithm = spec.algorithm
        # The fallback path (the model's own forward pass) can't pack sequences, so each micro-batch has a single one.
        # The actor and the critic train on the same micro-batches.
        critic = spec.other_models.get("critic", spec)
        can_pack = not (spec.capabilities.fallback_reason or critic.capabilities.fallback_reason)
        micro_batch_tokens = spec.budgets.micro_batch_tokens if can_pack else 1
        self._batcher = MicroBatcher(spec.algorithm, spec.config.max_new_tokens, micro_batch_tokens, worker_group.size)
        self.exporter = Exporter(initial_model, self, compute, spec.config.model.export_dtype)
        # A resumed run must have the same initial model, because checkpoints hold neither frozen weights nor the
        # reference model. A model's name does not prove that, so each checkpoint stores this fingerprint.
        self._initial_fingerprint = self._model_fingerprint({})
        self._other_fingerprints = {
            role: fingerprint(model.base_weights.values()) for role, model in self._other_models.items()
        }

    @property
    def is_intact(self) -> bool:
        return self._worker_group.is_intact

    @property
    def export_formats(self) -> list[str]:
        lora = self._config.model.lora
        if lora is None:
            return ["model"]
        return ["adapter", "model"] if lora.merge else ["adapter"]

    async def start(self) -> None:
        """Send the initial weights to the ranks, if their models were built without weights, on the meta device."""
        if self._initial_model.is_meta:
            await self._send_weights(self._initial_model.weights, None)
        for role, model in self._other_models.items():
            await self._send_weights(model.weights, role)
        await self._worker_group.run(LearnerWorker.release_device)

    async def compute_columns(self, samples: Sequence[TrainSample], names: Collection[Column]) -> None:
        # A frozen model of its own gets micro-batches of its own, since only one of it and the actor may need the
        # fallback path.
        remaining = set(names)
        for name, role in FROZEN_COLUMNS.items():
            if name in names and role in self._other_models:
                can_pack = not self._other_models[role].capabilities.fallback_reason
                tokens = self._spec.budgets.micro_batch_tokens if can_pack else 1
                await self._add_columns(samples, {name}, replace(self._batcher, micro_batch_tokens=tokens))
                remaining.remove(name)
        if remaining:
            await self._add_columns(samples, remaining, self._batcher)

    async def _add_columns(self, samples: Sequence[TrainSample], names: set[Column], batcher: MicroBatcher) -> None:
        batches_by_rank = await self._compute(batcher.split_across_ranks, samples)
        results_by_rank = await self._worker_group.scatter(LearnerWorker.compute_columns, batches_by_rank, names)
        for batches, results in zip(batches_by_rank, results_by_rank, strict=True):
            for batch, columns in zip(batches, results, strict=True):
                for name, column in columns.items():
                    parts = np.split(column, np.cumsum(batch.lengths))
                    for index, part in zip(batch.sample_indices, parts, strict=False):
                        samples[index].columns[name] = part.copy()

    async def train(
        self, updates: Sequence[Sequence[TrainSample]], step_params: StepParams, check_samples: Sequence[TrainSample]
    ) -> Metrics:
        if step_params.trains_policy and self._spec.only_loss_needs_reference and "reference" in self._other_models:
            await self.compute_columns([sample for update in updates for sample in update], ["reference_logprobs"])
        step = await self._compute(self._batcher.prepare, updates, step_params, check_samples)
        rank_metrics = await self._worker_group.scatter(LearnerWorker.train, step.rank_batches, step_params)
        return learner_metrics(self._config, step, step_params, rank_metrics)

    async def gather_weights(self, dtypes: Dtypes) -> WeightBucket:
        return await self._worker_group.run(LearnerWorker.gather_weights, dtypes)

    async def checksums(self, dtypes: Dtypes) -> dict[str, int]:
        return await self._worker_group.run(LearnerWorker.checksums, dtypes)

    async def sequence_logprobs(self, tokens: Sequence[int], images: PromptImages = ()) -> list[float]:
        return await self._worker_group.run(LearnerWorker.sequence_logprobs, tokens, images)

    async def save(self, folder: Path) -> Checksums:
        checksums: dict[str, FileChecksum] = {}
        files = await self._checkpoint_files()
        trained_fingerprints: dict[str, Tensor] = {}
        for index, shapes in enumerate(files):
            tensors = await self._worker_group.run(LearnerWorker.gather_state, dict.fromkeys(shapes, torch.float32))
            for key in shapes:
                if key.startswith("weight/"):
                    trained_fingerprints[key] = fingerprint([tensors[key]])
            if index == len(files) - 1:
                tensors["origin"] = self._initial_fingerprint
                tensors["fingerprint"] = self._model_fingerprint(trained_fingerprints)
                tensors |= {f"origin_{role}": values for role, values in self._other_fingerprints.items()}
            checksums.update(await self._compute(write_tensors, folder, index, tensors))
        return checksums

    async def restore(self, folder: Path) -> None:
        checkpoint = CheckpointReader(folder, self._initial_model.model)
        loaded = self._initial_fingerprint
        stored = checkpoint.read_fingerprints(loaded)
        # A model object that this run has already trained in place is accepted too, unless a reference is needed.
        # So is a model that was saved with the checkpoint, in any dtype.
        as_saved = (stored["fingerprint"].to(dtype).float() for dtype in EXPORT_DTYPES.values())
        is_trained_model = any(map(loaded.equal, as_saved)) and not self._spec.has_initial_model_as_reference
        if not (self._is_initial_model(stored["origin"]) or is_trained_model):
            raise InputError(
                f"the weights of {self._initial_model.source.path} are not those that this run started from. Go on "
                "with the original weights, or start a new run in another output."
            )
        self._check_other_models(checkpoint, is_inherited=folder == self._inherited_checkpoint)
        self._initial_fingerprint = stored["origin"].clone()
        # A branch may add a critic to a run that had none. That critic keeps its initial state.
        has_critic = checkpoint.has_critic
        for shapes in await self._checkpoint_files():
            saved_shapes = {key: shape for key, shape in shapes.items() if has_critic or not is_critic_state(key)}
            tensors = await self._compute(checkpoint.read, saved_shapes)
            await self._worker_group.run(LearnerWorker.load_state, tensors)

    async def export(self, export_format: str, folder: Path, *, is_final: bool = True) -> list[str]:
        return await self.exporter.export(export_format, folder, is_final=is_final)

    async def _send_weights(self, weights: Mapping[str, Tensor], role: Role | None) -> None:
        for names in split_into_buckets({name: weight.nbytes for name, weight in weights.items()}):
            bucket = WeightBucket({name: weights[name] for name in names})
            await self._worker_group.run(LearnerWorker.load_initial_weights, bucket, role)

    def _check_other_models(self, checkpoint: CheckpointReader, is_inherited: bool) -> None:
        """Refuse other weights than the checkpoint's run had. A branch may begin with new frozen models."""
        for role, values in self._other_fingerprints.items():
            may_differ = is_inherited and not (role == "critic" and checkpoint.has_critic)
            if may_differ or checkpoint.has_tensor(f"origin_{role}", values):
                continue
            alternative = "start a new run" if role == "critic" else "begin a branch with `rollgrove train --from`"
            raise InputError(
                f"{KEYS[role]} is {self._other_models[role].source.path}, but its weights are not those that this run "
                f"started with. Go on with the original weights, or {alternative}."
            )

    async def _checkpoint_files(self) -> list[dict[str, torch.Size]]:
        """Return the keys and shapes of the fp32 tensors in each file of a checkpoint."""
        shapes = await self._worker_group.run(LearnerWorker.state_shapes)
        sizes = {key: torch.float32.itemsize * shape.numel() for key, shape in shapes.items()}
        return [{key: shapes[key] for key in keys} for keys in split_into_buckets(sizes, FILE_BYTES)]

    def _is_initial_model(self, origin: Tensor) -> bool:
        """Return whether the loaded model has the fingerprint `origin`."""
        adapter = self._initial_model.adapter
        if adapter is None or adapter.settings.adapter:
            return torch.equal(self._initial_fingerprint, origin)
        # A new adapter's A is random, and a branch may have another seed. With B at zero, A has no effect on the model.
        weights = self._initial_model.weights
        ignored = {f"weight/{name}": fingerprint([weights[name]]) * torch.nan for name in weights if ".lora_A." in name}
        expected = self._model_fingerprint(ignored)
        return bool(((expected == origin) | expected.isnan()).all())

    def _model_fingerprint(self, trained_fingerprints: dict[str, Tensor]) -> Tensor:
        """Return the fingerprint of the whole model. A weight that is not listed still has its initial value."""
        initial_weights = self._initial_model.weights
        parts = []
        for name, _ in self._initial_model.model.named_parameters():
            part = trained_fingerprints.get(f"weight/{name}")
            parts.append(fingerprint([initial_weights[name]]) if part is None else part)
        return torch.cat(parts)
