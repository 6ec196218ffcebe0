"""The learner as the loop sees it. Its ranks compute; this divides their work, and does all that touches the disk."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rollgrove.algorithms.credit import assign_credit
from rollgrove.checkpoint.export import Exporter
from rollgrove.checkpoint.state import FILE_BYTES, CheckpointReader, write_tensors
from rollgrove.errors import InputError
from rollgrove.learner.batching import MicroBatcher, StepBatch, samples_of
from rollgrove.learner.models import LearnerSpec
from rollgrove.learner.worker import LearnerWorker, RankMetrics
from rollgrove.learner.worker_group import WorkerGroup
from rollgrove.model.loading.initial_model import InitialModel
from rollgrove.model.weights import Dtypes, WeightBucket, buckets, fingerprint
from rollgrove.types import Group, Metrics, StepParams
from rollgrove.utils.runtime import ComputeFn


class LearnerDriver:
    def __init__(self, worker_group: WorkerGroup, spec: LearnerSpec, start: InitialModel, compute: ComputeFn) -> None:
        self._worker_group, self._start, self._compute = worker_group, start, compute
        self._config, self._own = spec.config, spec.custom_functions
        budget = 1 if spec.capabilities.fallback_reason else spec.budgets.micro_batch_tokens
        self._batcher = MicroBatcher(self._config, budget, worker_group.size)
        self.exporter = Exporter(start, self, compute)
        # A resumed run must show that it has the same model: its name says little, and the KL reference isn't saved.
        self._origin = self._fingerprint({})

    @property
    def is_intact(self) -> bool:
        return self._worker_group.is_intact

    @property
    def export_formats(self) -> list[str]:
        lora = self._config.model.lora
        return ["adapter", *["model"] * lora.merge] if lora else ["model"]

    async def start(self) -> None:
        starting = self._start.weights
        for names in buckets({name: weight.nbytes for name, weight in starting.items() if self._start.is_meta}):
            await self._worker_group.run(
                LearnerWorker.load_initial_weights, WeightBucket({name: starting[name] for name in names})
            )
        await self._worker_group.run(LearnerWorker.release_device)

    async def train(self, updates: Sequence[Sequence[Group]], step_params: StepParams, probe: Group | None) -> Metrics:
        algorithm, groups = self._config.algorithm, [group for update in updates for group in update]
        if algorithm.has_critic or (algorithm.kl_coef and algorithm.kl_in == "reward"):
            await self._inspect(groups, step_params)
        credited = await self._compute(assign_credit, groups, algorithm, step_params.kl_coef, self._own.advantage)
        step = await self._compute(self._batcher.prepare, updates, step_params, probe)
        return (
            self._metrics(
                step, step_params, await self._worker_group.scatter(LearnerWorker.train, step.rank_batches, step_params)
            )
            | credited
        )

    async def gather_weights(self, dtypes: Dtypes) -> WeightBucket:
        return await self._worker_group.run(LearnerWorker.gather_weights, dtypes)

    async def checksums(self, dtypes: Dtypes) -> dict[str, int]:
        return await self._worker_group.run(LearnerWorker.checksums, dtypes)

    async def sequence_logprobs(self, tokens: Sequence[int]) -> list[float]:
        return await self._worker_group.run(LearnerWorker.sequence_logprobs, tokens)

    async def save(self, folder: Path) -> None:
        samples: dict[str, Tensor] = {}
        for number, shapes in enumerate(files := await self._files(), 1):
            tensors = await self._worker_group.run(LearnerWorker.gather_state, dict.fromkeys(shapes, torch.float32))
            samples |= {key: fingerprint([tensors[key]]) for key in shapes if key.startswith("weight/")}
            if number == len(files):
                tensors.update(origin=self._origin, fingerprint=self._fingerprint(samples))
            await self._compute(write_tensors, folder, number - 1, tensors)

    async def restore(self, folder: Path) -> None:
        saved, loaded = CheckpointReader(folder), self._origin
        marks = saved.read({"origin": loaded.shape, "fingerprint": loaded.shape})
        # A model object that this run has trained in place is the same model too, but no reference for KL.
        already_trained = torch.equal(loaded, marks["fingerprint"]) and not self._config.algorithm.kl_coef
        if not (torch.equal(loaded, marks["origin"]) or already_trained):
            raise InputError(
                f"the weights of {self._start.source.path} are not those that this run started from. Resume with the "
                "original weights, or choose another output."
            )
        self._origin = marks["origin"].clone()
        for shapes in await self._files():
            await self._worker_group.run(LearnerWorker.load_state, await self._compute(saved.read, shapes))

    async def export(self, product: str, folder: Path) -> None:
        await (self.exporter.adapter if product == "adapter" else self.exporter.model)(folder)

    async def _inspect(self, groups: Sequence[Group], step_params: StepParams) -> None:
        """Give the samples' credits the log-probs and values that their advantages depend on."""
        samples = samples_of(groups)
        shares = await self._compute(self._batcher.split_across_ranks, samples, step_params.weight_version)
        for share, results in zip(
            shares, await self._worker_group.scatter(LearnerWorker.forward_only, shares), strict=True
        ):
            for batch, columns in zip(share, results, strict=True):
                for name, column in columns.items():
                    for member, part in zip(
                        batch.sample_indices, np.split(column, np.cumsum(batch.lengths)), strict=False
                    ):
                        setattr(samples[member].credit, name, part.copy())

    async def _files(self) -> list[dict[str, torch.Size]]:
        shapes = await self._worker_group.run(LearnerWorker.state_shapes)
        sizes = {key: 4 * shape.numel() for key, shape in shapes.items()}
        return [{key: shapes[key] for key in keys} for keys in buckets(sizes, FILE_BYTES)]

    def _fingerprint(self, trained: dict[str, Tensor]) -> Tensor:
        keys = {f"weight/{name}": name for name, _ in self._start.model.named_parameters()}
        starting = self._start.weights
        return torch.cat([trained[k] if k in trained else fingerprint([starting[name]]) for k, name in keys.items()])

    def _metrics(self, step: StepBatch, step_params: StepParams, reports: Sequence[RankMetrics]) -> Metrics:
        sums: Counter[str] = Counter()
        for report in reports:
            sums.update(report.sums)
        algorithm, norms, critic_norms = self._config.algorithm, reports[0].norms, reports[0].critic_norms
        tokens, trained = max(1, step.tokens * self._config.train.passes), int(sums["tokens"])
        gaps = [
            sums[key.replace("compared", "gap")] / n for key, n in sums.items() if key.startswith("compared/") and n
        ]
        metrics: Metrics = {
            "loss": sums["loss"] / len(norms) if norms else None,
            "grad_norm": _finite_mean(norms),
            "logprob_gap": float(np.max(gaps)) if gaps else None,
            "clip_fraction": sums["clipped"] / tokens,
            "updates/applied": sum(map(math.isfinite, norms)),
            "updates/not_finite": sum(not math.isfinite(norm) for norm in (*norms, *critic_norms)),
            "samples/skipped": step.skipped,
            "tokens/trained": trained,
        }
        if algorithm.kl_coef:
            metrics |= {"kl": sums["kl"] / trained if trained else None, "kl_coef": step_params.kl_coef}
        if algorithm.entropy_coef and trained:
            metrics["entropy"] = sums["entropy"] / trained
        if critic_norms:
            metrics["critic/loss"] = sums["critic_loss"] / len(critic_norms)
            metrics["critic/grad_norm"] = _finite_mean(critic_norms)
        if self._config.importance in ("truncate", "mask"):
            metrics |= {
                "importance/mean": sums["importance"] / trained if trained else None,
                "importance/max": max(report.largest_ratio for report in reports) if trained else None,
                "importance/out_of_bounds": sums["outside"] / trained if trained else None,
            }
        return metrics


def _finite_mean(values: Sequence[float]) -> float | None:
    finite = [value for value in values if math.isfinite(value)]
    return statistics.fmean(finite) if finite else None
