"""The training loop, for one trade-off or for all at once.

A step is a fixed number of prompts at one λ. The token budget and the number of processes only decide how that step
is split into forward passes, so they do not change the result.
"""

import math
import random
from array import array
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import batched, count, islice
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from align_mol.checkpoint import Checkpoint
from align_mol.core import tradeoffs
from align_mol.core.divergences import DIVERGENCES
from align_mol.core.risk import pull, risks
from align_mol.core.scalarization import RunningRisks
from align_mol.core.tradeoffs import Weights
from align_mol.data.tokens import Exchange, Reply
from align_mol.errors import AlignMolError
from align_mol.job import Job
from align_mol.policy import lora, scoring
from align_mol.policy.conditioned import ConditionedLora
from align_mol.terminal import progress, say
from align_mol.training.drift import scales_for_max_kl
from align_mol.training.examples import Examples, StoredExamples

_WARM_UP = 0.1
_ENOUGH_PROMPTS = 2000


def plan(
    prompts: int, anchors: list[Weights], passes: float, per_step: int, seed: int
) -> Iterator[tuple[Sequence[int], Weights]]:
    """Every step's prompts and weights. Each batch gets a step at each of the anchors, in random order."""
    chance, turns = random.Random(seed), random.Random(seed)
    order = (index for _ in count() for index in array("q", chance.sample(range(prompts), prompts)))
    batches = batched(islice(order, math.ceil(passes * prompts)), per_step)
    return ((batch, weights) for batch in batches for weights in turns.sample(anchors, len(anchors)))


def keep_and_passes(job: Job) -> tuple[float, float]:
    """`training.keep` and `training.passes`, or their defaults.

    Half of the candidates, read once, teach more for their time, and more can be sampled. But the user's own are all
    there is, so all of them are read, and a small pool of them twice.
    """
    pool, settings = job.inputs.pool, job.config.training
    own = 2 * pool.with_candidates > len(pool)
    passes = min(max(1, _ENOUGH_PROMPTS / len(pool)), 2) if own and settings.data != "labels" else 1
    return settings.keep or (1.0 if own else 0.5), settings.passes or passes


class Trainer:
    def __init__(
        self, job: Job, examples: Examples | StoredExamples, held_out: Examples, weights: Weights | None
    ) -> None:
        """With `weights` this trains that trade-off, and with None an adapter conditioned on any."""
        self.job, self.examples, self.held_out = job, examples, held_out
        self.settings = settings = job.config.training
        self.count = len(job.config.names)
        self.keep, self.passes = keep_and_passes(job)
        self.anchors = [weights] if weights else tradeoffs.anchors(self.count)
        self.adapter = ConditionedLora.create(
            job.policy, len(self.anchors), settings.rank, settings.top_layers, job.config.seed
        )
        self.running = RunningRisks(self.count).to(job.device)
        for parameter in self.adapter.parameters():  # a process may get none of a step's prompts
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer = torch.optim.AdamW(self.adapter.parameters(), weight_decay=0.0, fused=True)
        self.steps = sum(1 for _ in self.plan())

    def plan(self) -> Iterator[tuple[Sequence[int], Weights]]:
        return plan(len(self.examples), self.anchors, self.passes, self.settings.prompts_per_step, self.job.config.seed)

    def train(self, title: str, state_file: Path) -> dict[str, Any]:
        """Train `self.adapter`, going on from `state_file` if it exists, and return what happened."""
        job, settings = self.job, self.settings
        losses = torch.zeros(self.steps)
        state = torch.nn.ModuleList([self.adapter, self.running])
        state.register_buffer("losses", losses)
        saved = Checkpoint(state_file, state, self.optimizer, job.processes)
        done = saved.restore()
        trackers = Accelerator(log_with=settings.report_to or None, project_dir=job.folder.path / "logs")
        trackers.init_trackers("align_mol")
        with progress(title, self.steps, done) as advance:
            for prompts, weights in islice(self.plan(), done, None):
                losses[done] = self.step(prompts, weights, settings.learning_rate * self._schedule(done))
                trackers.log({f"{title}/loss": float(losses[done])}, step=done)
                done += 1
                advance(1)
                saved.save_if_due(done)
        for tracker in trackers.trackers:
            tracker.finish()
        return {"steps": done, "scales_for_max_kl": self._settle(), "losses": losses.tolist()}

    @torch.no_grad()
    def _settle(self) -> list[float]:
        """Balance the centre with the corners, bring every anchor within `max_kl`, and return their scales."""

        def scales_of(anchors: list[Weights]) -> list[float]:
            return scales_for_max_kl(self.job, [*map(self.adapter.factors, anchors)], self.held_out.exchanges)

        if scales := scales_of(self.anchors[:-1]):
            self.adapter.balance_centre(scales)
        scales += scales_of(self.anchors[-1:])
        self.adapter.shrink(scales)
        if min(scales) < 1:
            say(f"Scaled the update by {' / '.join(f'{scale:.2f}' for scale in scales)} to stay within max_kl.")
        return scales

    def _schedule(self, step: int) -> float:
        """A linear rise, then a linear fall to 0."""
        rise = max(_WARM_UP * self.steps, 1)
        return min((step + 1) / rise, (self.steps - step) / max(self.steps - rise, 1), 1)

    def step(self, prompts: Sequence[int], weights: Weights, learning_rate: float) -> float:
        step_risks = self.accumulate(prompts, weights)
        weighted = step_risks * step_risks.new_tensor(weights)
        loss = float(weighted.sum())
        if not math.isfinite(loss + float(torch.nn.utils.clip_grad_norm_(self.adapter.parameters(), 1.0))):
            raise AlignMolError("The training loss or its gradient is not finite. Lower training.learning_rate.")
        self.running.update(weighted)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        return loss

    def accumulate(self, prompts: Sequence[int], weights: Weights) -> Tensor:
        """Leave in the adapter the gradient of the loss on these prompts, and return their risks [K]."""
        job, policy, settings = self.job, self.job.policy, self.settings
        divergence, point = DIVERGENCES[settings.divergence], torch.tensor(weights)
        examples = self.examples.select(prompts)
        if settings.scalarization == "linear":  # Tchebycheff compares the risks themselves, so it needs every pair
            examples = examples.extremes(pull(examples.targets, point, divergence), self.keep)
        coefficients = self.running.coefficients(settings.scalarization, point.to(job.device))
        total = torch.zeros(self.count, device=job.device)
        in_a_weighted_pool = (examples.targets.density @ point).nonzero()[:, 0].tolist()
        for batch in examples.select(list(job.processes.own(in_a_weighted_pool))).batches(policy):
            with self._applied(weights):
                part = risks(batch.scores(policy, settings.beta), batch.targets, divergence) * len(batch) / len(prompts)
                (part @ coefficients).backward()
            total += part.detach()
        job.processes.wait(partial(self._idle_pass, weights))
        for parameter in self.adapter.parameters():
            parameter.grad = job.processes.sum(parameter.grad)  # type: ignore[arg-type]
        return job.processes.sum(total)

    def _applied(self, weights: Weights) -> AbstractContextManager[None]:
        return lora.applied(self.job.policy.model, self.adapter.factors(weights, self.job.dtype))

    def _idle_pass(self, weights: Weights) -> None:
        """Forward and backward through the same blocks as a real pass, adding nothing to the gradient."""
        with self._applied(weights):
            scoring.log_probs(self.job.policy, [Exchange([], [0], [Reply("", [0], True)])]).mul(0).backward()
