"""The training loop. It obeys the plan, and knows its sampler and learner only by their protocols."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollgrove.algorithms.advantages import grpo
from rollgrove.evaluation import evaluate
from rollgrove.health import Health
from rollgrove.metrics import batch_metrics, summarise
from rollgrove.plan import Plan, Visit
from rollgrove.rewards.scorer import Scorer
from rollgrove.runs.console import Console
from rollgrove.runs.folder import Checkpoint, RunFolder
from rollgrove.runtime import Runtime, Stopped, gather
from rollgrove.types import Group, Learner, Metrics, Prompt, Sampler


@dataclass
class Loop:
    plan: Plan
    prompts: Sequence[Prompt]
    eval_prompts: Sequence[Prompt]
    sampler: Sampler
    scorer: Scorer
    learner: Learner
    health: Health
    folder: RunFolder
    console: Console
    runtime: Runtime

    _history: list[Mapping[str, Any]] = field(default_factory=list)
    _examples: Sequence[Group] = ()
    _unsaved: tuple[int, Metrics] | None = None
    """The last step, while the weights are exactly its result and no checkpoint has them."""
    _saved_at: float = field(default_factory=time.monotonic)

    async def run(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """Train from `checkpoint`, which the learner has restored, to the end of the plan. Returns the summary."""
        done = checkpoint.step if checkpoint else 0
        self._history += self.folder.history()
        try:
            await self.sampler.publish(done)
            if not self._history or self._history[-1]["step"] < done:
                await self._close_step(done, checkpoint.metrics if checkpoint else {"step": 0})
            for step in range(done + 1, self.plan.steps + 1):
                line = await self._train_step(step)
                if self.plan.saves(step, time.monotonic() - self._saved_at):
                    await self._save()
                await self._close_step(step, line)
        except Exception as error:
            await self._save()
            saved = self.folder.latest_checkpoint()
            reason = "interrupted" if isinstance(error, Stopped) else "failed"
            self.folder.write_summary(summarise(self._history, saved.step if saved else 0, reason))
            if saved:
                self.console.note(
                    f"Step {saved.step} is saved. To resume: rollgrove train {self.folder.path}/config.yaml"
                )
            raise
        self.console.phase("writing the model")
        await self.folder.save_model(self.learner.export)
        summary = summarise(self._history, self.plan.steps, self.plan.stop_reason)
        self.folder.write_summary(summary)
        self.console.finish(summary, self._examples, str(self.folder.model))
        return summary

    async def _train_step(self, step: int) -> Metrics:
        started = time.perf_counter()
        self.console.phase("sampling", step, lambda: self.sampler.tokens_generated)
        groups = await self.runtime.unless_stopped(gather(map(self._roll_out, self.plan.visits(step))))
        self.scorer.check_any_succeeded()
        sampled = time.perf_counter()

        self.console.phase("learning")
        lr = self.plan.lr(step)
        before, self._unsaved = self._unsaved, None
        try:
            learned = await self.learner.train(self.plan.updates(groups), lr)
        except Stopped:  # raised only before the weights move
            self._unsaved = before
            raise
        line = {"step": step, **batch_metrics(step, groups), "lr": lr, **learned}
        self.folder.log_samples("rollouts", step, groups, self.plan.config.log.rollout_mb)
        self.health.check([*self._history, line])
        await self.sampler.publish(step)

        ended = time.perf_counter()
        line |= {
            "time/step": ended - started,
            "time/sample": sampled - started,
            "time/learn": ended - sampled,
            "time/tokens_per_s": (line["tokens/generated"] or 0) / (ended - started),
        }
        self._unsaved, self._examples = (step, line), groups[:3]
        for kind, message in self.health.warnings([*self._history, line], groups):
            self.folder.log_warning(step, kind, message)
            self.console.warn(f"step {step}: {message}")
        return line

    async def _roll_out(self, visit: Visit) -> Group:
        """Each group is scored as soon as it is complete, while others still generate."""
        prompt = self.prompts[visit.prompt]
        trajectories = await self.sampler.generate(self.plan.request(visit, prompt))
        scores = await self.scorer.score(prompt, trajectories)
        return Group(prompt, trajectories, scores, grpo([score.reward for score in scores]))

    async def _close_step(self, step: int, line: Metrics) -> None:
        """Evaluate if it is due, and write the step's line. A resumed run comes here first if that is missing."""
        if self.plan.evaluates(step):
            started, config = time.perf_counter(), self.plan.config
            self.console.phase("evaluating", step, lambda: self.sampler.tokens_generated)
            scoring = evaluate(config, self.eval_prompts, self.sampler, self.scorer)
            metrics, groups = await self.runtime.unless_stopped(scoring)
            self.folder.log_samples("eval", step, groups, config.log.rollout_mb)
            line, self._examples = line | metrics | {"time/eval": time.perf_counter() - started}, groups[:3]
        elif step == 0:
            return
        self.folder.log_metrics(line)
        self._history.append(line)
        self.console.step(line)

    async def _save(self) -> None:
        if self._unsaved is not None:
            (step, line), self._unsaved = self._unsaved, None
            self.console.phase("saving")
            await self.folder.save_checkpoint(step, line, self.learner.save, self.plan.config.checkpoint.keep)
            self._saved_at = time.monotonic()
