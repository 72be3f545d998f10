"""Fits an actor-critic to the corpus: from what a run has shown so far, head for its best settings.

An episode gives reinforcement learning one noisy number for 30 decisions. A sweep prices every
level at every decision of its runs, and can be learned from again and again.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lrpilot.control.actor import Actor
from lrpilot.control.controls import ACTIONS, CONTROLS
from lrpilot.control.rules import ALL_FEATURES, SHAPES, STEP_FEATURES
from lrpilot.rl.returns import leads
from model import ActorCritic
from scripts.corpus import costs
from scripts.corpus.files import Task
from scripts.corpus.sweep import BRANCHES, DECISIONS, LEVEL_SPAN, STRETCHES

_GAIN = 0.6  # the share of the way to its estimate that one decision goes
_PULL, _EFFORT = 0.01, 0.002
# In standard deviations of a feature; without it the actor memorises tasks. Those of the steps are
# measured more exactly, and get less.
_JITTER, _STEP_JITTER = 0.4, 0.2
_EXACT = (
    *("progress", "decision_share", "last_action", "adaptive_optimizer", "whitened"),
    *(*SHAPES, "has_roles", "has_validation", "steers_decay"),
)
_AS_GOOD = 0.007  # in log loss; of levels this close to the best, the middle one is aimed at
_CAUTION = 0.005  # for each e-fold above the best level: when unsure, err low
_STEEP = 0.1  # a task on which a miss by a factor of e costs more than this counts for less
_REAL_COUNT = 2.5  # real pretrained networks are dear to sweep, and common in use
_LOYALTY = 0.05  # for a squared change in the log of a control that has no branches
_BATCH = 48
# Of the fits. Higher ones lower the cost on held-out tasks a little, but spoil tiny problems.
RATES = {"pilot": 9e-4, "scheduler": 1.2e-3}
_BRANCHED = [ACTIONS.index(name) for name in BRANCHES]
_SPANS = torch.tensor([0, *(control.span for control in CONTROLS.values())])


class Examples(NamedTuple):
    """A row for each run, with its task's costs."""

    observations: np.ndarray  # [runs, decisions, features]
    levels: Tensor  # [runs, decisions]
    counts: Tensor  # likewise: how much each decision counts
    proposals: Tensor  # [runs, decisions, actions]
    curves: Tensor  # [runs, LEVELS]
    best: Tensor  # [runs, 1]
    slopes: Tensor  # [runs, BRANCHES]
    curvatures: Tensor  # likewise
    chances: Tensor  # [runs]


def examples_of(tasks: Sequence[Task]) -> Examples:
    tasks = [task for task in tasks if costs.informative(task.runs)]
    sizes = torch.tensor([len(task.runs) for task in tasks])
    observations, levels, proposals = (
        np.stack([getattr(run, name) for task in tasks for run in task.runs]).astype(np.float32)
        for name in ("observations", "levels", "proposals")
    )
    grid = torch.tensor(costs.LEVELS).float()
    curves = torch.tensor(np.stack([costs.level_costs(task.runs) for task in tasks])).float()
    best = (-curves / _AS_GOOD).softmax(1) @ grid[:, None]
    steepness = _interpolate(curves, best + torch.tensor([-1.0, 1.0])).mean(1, keepdim=True)
    shares = (_STEEP / steepness.clamp(min=_STEEP)).sqrt()
    real = torch.tensor([["pretrained" in task.title] for task in tasks])
    curves = shares * curves + _CAUTION * (grid - best).relu()

    branches = torch.tensor(np.stack([costs.branch_costs(task.runs) for task in tasks])).float()
    slopes, curvatures = (shares[..., None] * branches).unbind(2)
    # One task's curvature is mostly noise, and so is much of its slope: go half the way.
    curvatures = 2 * curvatures.nanmean(0).nan_to_num().clamp(min=0.01).expand_as(slopes)
    matters = torch.ones(DECISIONS)
    matters[:4] = matters[-4:] = 0.3  # the base schedule is near zero there
    chances = torch.where(real[:, 0], _REAL_COUNT, 1.0) / sizes
    by_task = (curves, best, slopes.nan_to_num(), curvatures, chances)
    counts = matters * torch.tensor(observations.any(axis=2))
    by_run = (torch.tensor(levels), counts, torch.tensor(proposals))
    return Examples(observations, *by_run, *(x.repeat_interleave(sizes, 0) for x in by_task))


def _interpolate(curves: Tensor, levels: Tensor) -> Tensor:
    """[runs, LEVELS] at [runs, any], with a gradient towards the cheaper side."""
    place = ((levels - costs.LEVELS[0]) / costs.STEP).clamp(0, len(costs.LEVELS) - 1.001)
    left = place.long()
    return torch.lerp(curves.gather(1, left), curves.gather(1, left + 1), place - left)


def _unrolled(actor: Actor, inputs: Tensor) -> list[Tensor]:
    """The outputs and the memory. All are [runs, decisions, any]."""
    never = torch.zeros(DECISIONS, len(inputs), dtype=torch.bool)
    found = actor.unroll(inputs.transpose(0, 1), actor.initial_state(len(inputs)), never)
    return [part.transpose(0, 1) for part in found]


def expected_costs(actor: Actor, batch: Examples, noise: Tensor | float = 0.0) -> dict[str, Tensor]:
    """[runs]: what the actor's choices would cost, and the terms that only steady the fit."""
    outputs = _unrolled(actor, actor.normalise(batch.observations) + noise)[0]
    aims = batch.levels + LEVEL_SPAN / _GAIN * outputs[..., 0].tanh()
    changes = _SPANS * (outputs.tanh() - batch.proposals)
    branched, held = changes[..., _BRANCHED], torch.ones(len(ACTIONS))
    held[_BRANCHED] = 0
    others = batch.slopes[:, None] * branched + batch.curvatures[:, None] / 2 * branched.square()
    # The cost is flat far from the best level, where only the pull shows the way.
    pull = F.huber_loss(aims, batch.best.expand_as(aims), reduction="none")
    terms = {
        "level": _interpolate(batch.curves, aims),
        "branches": others.sum(2),
        "rest": _PULL * pull
        + _EFFORT * outputs[..., 0].square()
        + _LOYALTY * changes.square() @ held,
    }
    return {name: (x * batch.counts).sum(1) / batch.counts.sum(1) for name, x in terms.items()}


def _jitter_of(feature: str) -> float:
    return 0.0 if feature in _EXACT else _STEP_JITTER if feature in STEP_FEATURES else _JITTER


def fit_actor(actor: Actor, tasks: Sequence[Task], updates: int, rate: float) -> None:
    """The controls that have no branches stay as they were in the runs."""
    examples, generator = examples_of(tasks), torch.Generator().manual_seed(0)
    jitter = torch.tensor([_jitter_of(name) for name in ALL_FEATURES])
    optimizer = torch.optim.AdamW(actor.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, updates, pct_start=0.1)
    for _ in range(updates):
        rows = torch.multinomial(examples.chances, _BATCH, replacement=True, generator=generator)
        noise = torch.randn(_BATCH, 1 + DECISIONS, len(jitter), generator=generator)
        batch = Examples(*(column[rows] for column in examples))
        terms = expected_costs(actor, batch, jitter * (noise[:, :1] + noise[:, 1:]))
        optimizer.zero_grad()
        torch.stack([*terms.values()]).sum(0).mean().backward()
        torch.nn.utils.clip_grad_norm_(actor.parameters(), 1.0)
        optimizer.step()
        schedule.step()


@torch.no_grad()
def mean_cost(actor: Actor, tasks: Sequence[Task]) -> float:
    """Of the levels that it would aim at, in runs that others have steered."""
    examples = examples_of(tasks)
    return float(
        expected_costs(actor, examples)["level"] @ examples.chances / examples.chances.sum()
    )


def _pairs(model: ActorCritic, tasks: Sequence[Task]) -> list[Tensor]:
    """Neighbouring runs, as the groups of two that A3C plays, at the starts of their stretches.

    Returns [pairs, 2, starts, any]: what the critic reads, the shapes times the lead, and the part
    of the final lead that is still to come.
    """
    found = []
    for task in tasks:
        runs = [run for run in task.runs if np.count_nonzero(run.rewards) == STRETCHES]
        for pair in (pair for pair in itertools.pairwise(runs) if pair[0].kind == pair[1].kind):
            inputs = model.actor.normalise(np.stack([run.observations for run in pair]))
            rewards = torch.tensor(np.stack([run.rewards for run in pair])).float().T
            lead = leads(rewards, torch.ones_like(rewards, dtype=torch.bool)).T[..., None]
            starts = 1 + pair[0].rewards.nonzero()[0][:-1]
            seen = torch.cat([inputs, _unrolled(model.actor, inputs)[1].detach()], 2)[:, starts]
            now = lead[:, starts]
            found.append((seen, now * model.actor.shapes(inputs)[:, starts], lead[:, -1:] - now))
    return [torch.stack(column) for column in zip(*found, strict=True)]


def _errors(model: ActorCritic, seen: Tensor, shaped_leads: Tensor, to_come: Tensor) -> Tensor:
    values = model.critic(seen) + shaped_leads @ model.lead_weights[:, None]
    return (values - values.mean(1, keepdim=True) - to_come).square().mean()


def fit_critic(model: ActorCritic, tasks: Sequence[Task], updates: int) -> None:
    pairs, generator = _pairs(model, tasks), torch.Generator().manual_seed(0)
    groups = [{"params": model.critic.parameters()}, {"params": [model.lead_weights], "lr": 0.02}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.1)
    for _ in range(updates):
        rows = torch.randint(len(pairs[0]), (_BATCH,), generator=generator)
        seen, *rest = (column[rows] for column in pairs)
        optimizer.zero_grad()
        _errors(
            model, seen + _STEP_JITTER * torch.randn(seen.shape, generator=generator), *rest
        ).backward()
        optimizer.step()


@torch.no_grad()
def explained_by_critic(model: ActorCritic, tasks: Sequence[Task]) -> float:
    """The share of the variance of what is still to come."""
    pairs = _pairs(model, tasks)
    return 1 - float(_errors(model, *pairs) / pairs[2].square().mean())
