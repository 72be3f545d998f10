"""Fits an actor to sweeps: from whatever a run has shown so far, head for the task's best level.

An episode gives reinforcement learning one noisy number for 30 decisions. A sweep prices every
level at every decision of its runs, and can be learned from again and again.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lrpilot.control.actor import Actor
from lrpilot.control.rules import ALL_FEATURES, SHAPES
from scripts.supervised.sweep import DECISIONS, LEVEL_SPAN, SPACING, Sweep

_STEP = 0.1
_LEVELS = np.arange(-18, 6, _STEP)
_WORST = 0.7  # in log loss; a run that is twice as bad as the best has simply failed
_LEAST_RISE, _RISE_ABOVE = 0.06, 0.15  # log loss for each e-fold of the level, outside a sweep
_BLUR = 0.35  # a sweep's losses are noisy, and no controller holds a level more exactly
_GAIN = 0.6  # the share of the way to its estimate that one decision goes
_PULL, _EFFORT = 0.1, 0.002
_JITTER = 0.3  # in standard deviations of a feature; without it the actor memorises tasks
_EXACT = (
    *("progress", "decision_share", "last_action", "adaptive_optimizer"),
    *(*SHAPES, "has_roles", "has_validation", "steers_decay"),
)
# Real networks are larger than the family's, so a teacher also holds for these features, enlarged.
_SIZES, _BEYOND = ("kernel_share", "log_matrices", "log_matrix_size", "size"), 2.5
_AS_GOOD = 0.01  # in log loss; of levels this close to the best, the middle one is aimed at
_CAUTION = 0.015  # log loss for each e-fold above the best level: when unsure, err low
_BATCH, _RATE = 48, 1.5e-3
_LOYALTY = 3.0  # log loss for a squared change of a teacher's output
REAL_COUNT = 3.0  # real pretrained networks are dear to sweep, and common in use


def informative(sweep: Sweep) -> bool:
    """Not so if no level learns anything, or if all diverge."""
    return len(sweep.losses) > 0 and bool(sweep.losses.max() > 1.05 * sweep.losses.min() > 0)


def level_costs(sweep: Sweep) -> np.ndarray:
    """The log of the final loss over the best, for each of `_LEVELS`."""
    costs = np.minimum(np.log(sweep.losses / sweep.losses.min()), _WORST)
    below, above = (sweep.targets[0] - _LEVELS).clip(0), (_LEVELS - sweep.targets[-1]).clip(0)
    steeper = max((costs[0] - costs[1]) / SPACING - _LEAST_RISE, 0)
    curve = np.interp(_LEVELS, sweep.targets, costs)
    curve += _LEAST_RISE * below + steeper * below.clip(max=1) + _RISE_ABOVE * above
    kernel = np.exp(-0.5 * (np.arange(-12, 13) * _STEP / _BLUR) ** 2)
    curve = np.convolve(np.pad(curve, 12, "edge"), kernel / kernel.sum(), "valid")
    return curve - curve.min()


def _interpolate(curves: Tensor, levels: Tensor) -> Tensor:
    """[runs, len(_LEVELS)] at [runs, decisions], with a gradient towards the cheaper side."""
    place = ((levels - _LEVELS[0]) / _STEP).clamp(0, len(_LEVELS) - 1.001)
    left = place.long()
    return torch.lerp(curves.gather(1, left), curves.gather(1, left + 1), place - left)


def _outputs(actor: Actor, inputs: Tensor) -> Tensor:
    """[decisions, runs, actions]"""
    never = torch.zeros(inputs.shape[:2], dtype=torch.bool)
    return actor.unroll(inputs, actor.initial_state(inputs.shape[1]), never)[0]


def imitate(
    actor: Actor,
    sweeps: Sequence[Sweep],
    updates: int,
    seed: int,
    counts: Sequence[float] | None = None,
    teacher: Actor | None = None,
    rate: float = _RATE,
) -> None:
    """Sets the actor's weights and its observation statistics. Its other controls stay neutral.

    `counts` says how many tasks each sweep stands for. With a `teacher` the actor keeps its
    statistics and the teacher's other controls, and on runs without a sweep its level too.
    """
    known = [sweep.observations for sweep in sweeps if not len(sweep.losses)]
    kept = torch.tensor([informative(sweep) for sweep in sweeps])
    shares = (torch.tensor(counts) if counts else torch.ones(len(sweeps)))[kept]
    sweeps = list(filter(informative, sweeps))
    observations = np.concatenate([sweep.observations for sweep in sweeps])
    levels = torch.from_numpy(np.concatenate([sweep.levels for sweep in sweeps]))
    runs = torch.tensor([len(sweep.levels) for sweep in sweeps])
    curves = torch.from_numpy(np.stack([level_costs(sweep) for sweep in sweeps])).float()
    curves, chances = curves.repeat_interleave(runs, 0), (shares / runs).repeat_interleave(runs)
    best = (-curves / _AS_GOOD).softmax(1) @ torch.from_numpy(_LEVELS).float()[:, None]
    curves += _CAUTION * (torch.from_numpy(_LEVELS).float() - best).relu()
    if teacher is None:
        actor.normaliser.update(0, observations[levels.isfinite().numpy()])
        actor.refresh()
        torch.nn.init.zeros_(actor.head.weight[1:])
    anchors = actor.normalise(np.concatenate(known)) if known else None
    inputs = actor.normalise(observations)
    matters = torch.ones(DECISIONS)
    matters[:4] = matters[-4:] = 0.3  # the base schedule is near zero there
    weights, levels = matters * levels.isfinite(), levels.nan_to_num()
    jitter = _JITTER * torch.tensor([n not in _EXACT for n in ALL_FEATURES[: inputs.shape[-1]]])
    sizes = torch.tensor([name in _SIZES for name in ALL_FEATURES[: inputs.shape[-1]]])

    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(actor.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, updates, pct_start=0.1)
    for _ in range(updates):
        batch = torch.multinomial(chances, _BATCH, replacement=True, generator=generator)
        noise = torch.randn(1 + DECISIONS, _BATCH, len(jitter), generator=generator)
        noisy = inputs[batch].transpose(0, 1) + jitter * (noise[0] + noise[1:])
        everything = _outputs(actor, noisy)
        outputs = everything[..., 0].T
        aim = levels[batch] + LEVEL_SPAN / _GAIN * outputs.tanh()
        # The cost is flat far from the best level, where only the pull shows the way.
        pull = F.huber_loss(aim, best[batch].expand_as(aim), reduction="none")
        losses = _interpolate(curves[batch], aim) + _PULL * pull + _EFFORT * outputs.square()
        loss = (losses * weights[batch]).sum() / weights[batch].sum()
        if teacher is not None:
            change = everything - _outputs(teacher, noisy).detach()
            loss = loss + _LOYALTY * change[..., 1:].square().sum(-1).mean()
        if teacher is not None and anchors is not None:
            some = anchors[torch.randint(len(anchors), (_BATCH,), generator=generator)]
            beyond = _BEYOND * torch.rand(_BATCH, len(jitter), generator=generator) * sizes
            beyond *= torch.rand(_BATCH, 1, generator=generator) < 0.5
            noisy = some.transpose(0, 1) + jitter * (2 * noise[0] + noise[1:]) + beyond
            change = _outputs(actor, noisy) - _outputs(teacher, noisy).detach()
            loss = loss + _LOYALTY * change.square().sum(-1).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(actor.parameters(), 1.0)
        optimizer.step()
        schedule.step()
