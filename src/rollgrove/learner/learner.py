"""The learner as the loop sees it. Its ranks compute; this divides their work, and does all that touches the disk."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollgrove.errors import InputError
from rollgrove.learner.batches import Batcher, Step
from rollgrove.learner.optimizer import MOMENTS
from rollgrove.learner.storage import FILE_BYTES, SavedTensors, write_tensors
from rollgrove.learner.team import Team
from rollgrove.learner.trainer import Blueprint, Report, Trainer
from rollgrove.model.policy import trained_names
from rollgrove.model.source import ModelSource
from rollgrove.model.weights import Bucket, Dtypes, buckets, cast_buckets, fingerprint
from rollgrove.model.writing import write_model
from rollgrove.runtime import Compute
from rollgrove.types import Group, Metrics


class TeamLearner:
    def __init__(
        self, team: Team, blueprint: Blueprint, source: ModelSource, start: PreTrainedModel, compute: Compute
    ) -> None:
        """`start` has the starting weights. In one process it is the blueprint's model, which is trained in place."""
        self._team, self._source, self._compute = team, source, compute
        self._model, self._start, self._config = blueprint.model, start, blueprint.config
        budget = 1 if blueprint.route.plain_reason else blueprint.budgets.micro_batch_tokens
        self._batcher = Batcher(budget, team.size, keep_zeros=self._config.algorithm.kl_coef > 0)
        self._shapes = {
            f"{kind}/{name}": torch.Size() if kind == "step" else self._model.get_parameter(name).shape
            for name in trained_names(self._model)
            for kind in ("weight", "step", *MOMENTS)
        }
        # A resumed run must show that it has the same model: its name says little, and the KL reference isn't saved.
        self._origin = self._fingerprint({})

    @property
    def intact(self) -> bool:
        return self._team.intact

    async def start(self) -> None:
        if self._start is not self._model:
            starting = {name: weight.detach() for name, weight in self._start.named_parameters()}
            for names in buckets({name: weight.nbytes for name, weight in starting.items()}):
                await self._team.run(Trainer.fill, Bucket({name: starting[name] for name in names}))
        await self._team.run(Trainer.rest)

    async def train(self, updates: Sequence[Sequence[Group]], lr: float, version: int, probe: Group | None) -> Metrics:
        step = await self._compute(self._batcher.prepare, updates, version, probe)
        return self._metrics(step, await self._team.train(step.shares, lr))

    async def weights(self, dtypes: Dtypes) -> Bucket:
        return await self._team.run(Trainer.weights, dtypes)

    async def checksums(self, dtypes: Dtypes) -> dict[str, int]:
        return await self._team.run(Trainer.checksums, dtypes)

    async def score(self, tokens: Sequence[int]) -> list[float]:
        return await self._team.run(Trainer.score, tokens)

    async def save(self, folder: Path) -> None:
        samples: dict[str, Tensor] = {}
        for number, keys in enumerate(files := self._files(), 1):
            tensors = await self._team.run(Trainer.read, dict.fromkeys(keys, torch.float32))
            samples |= {key: fingerprint([tensors[key]]) for key in keys if key.startswith("weight/")}
            if number == len(files):
                tensors.update(origin=self._origin, fingerprint=self._fingerprint(samples))
            await self._compute(write_tensors, folder, number - 1, tensors)

    async def restore(self, folder: Path) -> None:
        saved, loaded = SavedTensors(folder), self._origin
        marks = saved.read({"origin": loaded.shape, "fingerprint": loaded.shape})
        # A model object that this run has trained in place is the same model too, but no reference for KL.
        already_trained = torch.equal(loaded, marks["fingerprint"]) and not self._config.algorithm.kl_coef
        if not (torch.equal(loaded, marks["origin"]) or already_trained):
            raise InputError(
                f"the weights of {self._source.path} are not those that this run started from. Resume with the "
                "original weights, or choose another output."
            )
        self._origin = marks["origin"].clone()
        for keys in self._files():
            await self._team.run(Trainer.write, await self._compute(saved.read, {k: self._shapes[k] for k in keys}))

    async def export(self, folder: Path) -> None:
        if self._start is self._model:
            await self._compute(self._source.export, self._model, folder)
            return
        await write_model(folder, self._model, self, self._compute, torch.float32, untie=False)
        await self._compute(self._source.export_companions, self._model, folder)
        if (given := self._source.given) is not None:  # the caller's object is trained in place, wherever that is done
            torch.nn.Module.float(given)
            for dtypes in cast_buckets(given, {name: torch.float32 for name, _ in given.named_parameters()}):
                for name, weight in (await self.weights(dtypes)).items():
                    await self._compute(given.get_parameter(name).detach().copy_, weight)

    def _files(self) -> list[list[str]]:
        return list(buckets({key: 4 * shape.numel() for key, shape in self._shapes.items()}, FILE_BYTES))

    def _fingerprint(self, trained: dict[str, Tensor]) -> Tensor:
        names = (name for name, _ in self._model.named_parameters())
        samples = (trained.get(f"weight/{name}", fingerprint([self._start.get_parameter(name)])) for name in names)
        return torch.cat(list(samples))

    def _metrics(self, step: Step, reports: Sequence[Report]) -> Metrics:
        sums: Counter[str] = Counter()
        for report in reports:
            sums.update(report.sums)
        updates, norms = step.shares[0].updates, reports[0].norms
        finite = [norm for norm in norms if math.isfinite(norm)]
        tokens, trained = max(1, sum(update.tokens for update in updates)), int(sums["tokens"])
        metrics: Metrics = {
            "loss": sums["loss"] / len(updates),
            "grad_norm": statistics.fmean(finite) if finite else None,
            "logprob_gap": sums["gap"] / sums["fresh"] if sums["fresh"] else None,
            "clip_fraction": sums["clipped"] / tokens,
            **({"kl": sums["kl"] / tokens} if self._config.algorithm.kl_coef else {}),
            "updates/applied": len(finite),
            "updates/not_finite": len(norms) - len(finite),
            "samples/skipped": step.skipped,
            "tokens/trained": trained,
        }
        if self._config.importance != "none":
            metrics |= {
                "importance/mean": sums["weight"] / trained if trained else None,
                "importance/max": max(report.largest_ratio for report in reports) if trained else None,
                "importance/out_of_bounds": sums["outside"] / trained if trained else None,
            }
        return metrics
