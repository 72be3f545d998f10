"""Pilot's step: AdamW on whitened gradients, measured before it is taken."""

import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from lrpilot.control.controls import VECTOR_ROLES
from lrpilot.control.guards import STEP_MEMORY
from lrpilot.control.schedule import Controls
from lrpilot.errors import UserError
from lrpilot.optim import budget, origin, setup, shards
from lrpilot.optim.setup import Entry, Run
from lrpilot.optim.whitening import refresh

DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-15, "weight_decay": 0.0}
_SPIKE, _NORM_MEMORY = 4.0, 0.9  # the most times the gradient's usual norm; how slowly that moves
_MOST_DECAY = 0.5  # of a matrix's mean step
_STEADY = 0.4  # a scalar's momentum over its gradient's size; noise gives 0.2, and one sign 1
_STEP_SIZE_PACE = 0.2
_PATIENCE = 12  # losses in a row that are not finite, before our own steps are suspected
_REPAIR_EVERY = 10  # steps


def is_fixed(group: dict[str, Any], setting: str) -> bool:
    """Whether the user has chosen a group's "weight_decay" or "momentum", so that it stays."""
    return setting in group.get("fixed", "")


class WhitenedAdamW(Optimizer):
    """`tables` names the model's embeddings. A group's "scale" is a factor on its rate."""

    def __init__(
        self, groups: list[dict[str, Any]], model: nn.Module, tables: Collection[str]
    ) -> None:
        super().__init__(groups, dict(DEFAULTS))
        self._model, self._tables, self._run = model, set(tables), Run()
        self._built_with = len(self._entries())  # weights; later ones need not be the model's
        self._counter = budget.UseCounter(model)
        self._sharded = any(shards.is_sharded(entry.weight) for entry in self._entries())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for weight in self.param_groups[-1]["params"]:
            setup.check(weight)

    def _entries(self) -> list[Entry]:
        pairs = ((group, weight) for group in self.param_groups for weight in group["params"])
        return [Entry(i, *pair) for i, pair in enumerate(pairs)]

    def _local(self, tensor: Tensor) -> Tensor:
        """This rank's part."""
        return shards.local_part(tensor) if self._sharded else tensor

    def set_controls(self, controls: Controls, max_lr: float = math.inf) -> None:
        for group in self.param_groups:
            group["lr"] = controls.rate_of(group.get("role"), group.get("scale", 1.0), max_lr)
            if controls.momentum is not None and not is_fixed(group, "momentum"):
                group["betas"] = (controls.momentum, group["betas"][1])
            steered = group.get("role") not in VECTOR_ROLES and not is_fixed(group, "weight_decay")
            if controls.weight_decay is not None and steered:
                group["weight_decay"] = controls.weight_decay

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.descend(math.inf)
        return loss

    @torch.no_grad()
    def descend(self, most_drop: float) -> Tensor | None:
        """Take a step, shortened so that `-(gradient . step)` is at most `most_drop`.

        Returns that drop as it would have been, and the slope: the gradient times the moving
        average of the steps before. It never waits for the device, and overwrites the gradients.
        """
        if not (learning := self.prepare()):
            return None
        with torch.autocast(learning[0].weight.device.type, enabled=False):
            run, weights = self._run, [entry.weight for entry in learning]
            gradients = [w.grad.to_dense() if w.grad.is_sparse else w.grad for w in weights]
            factor = self._clip_spike(gradients)
            self._update_whiteners(learning, gradients, factor)
            if run.nan_stage and not self._diagnose_nan(bool(factor)):
                return None
            steps, rows = self._propose(learning, gradients, factor)
            signals = self._sum(rows, weights)
            scale = (most_drop / signals[0].abs()).nan_to_num(1.0).clamp(max=1)
            self._apply(learning, steps, scale, taken=factor > 0)
        if run.nan_stage:  # the steps were to blame, and an infinite slope rings `BlowUpAlarm`
            run.nan_stage, signals[1] = 0, math.inf
        return signals

    @torch.no_grad()
    def prepare(self) -> list[Entry]:
        """The weights that have a gradient. Those for which it is the first get their state."""
        learning, run = [e for e in self._entries() if e.weight.grad is not None], self._run
        if not run.steps:
            self._check_weights()
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise UserError(
                "Pilot's step cannot be captured in a CUDA graph. Capture the forward and backward "
                "pass, and call step() outside."
            )
        if learning and not run.steps:  # any state so far was made for other first weights
            self.state.clear()
            run.trained, run.typical = False, origin.typical_size([e.weight for e in learning])
        if fresh := [entry for entry in learning if not self.state.get(entry.weight)]:
            with torch.autocast(fresh[0].weight.device.type, enabled=False):
                self.state.update(setup.first_states(run, fresh, self._model))
            run.decayed = setup.decayed(self._entries(), self._model)
        return learning

    def _check_weights(self) -> None:
        names, own = setup.names_of(self._model), self._entries()[: self._built_with]
        if any(id(e.weight) not in names or hasattr(e.weight, "_fsdp_flattened") for e in own):
            raise UserError(
                "Pilot's weights are no longer the model's. Build Pilot after fully_shard, and "
                "after any change of layers. Under DeepSpeed or FSDP1, use PilotLR with AdamW."
            )

    def _clip_spike(self, gradients: list[Tensor]) -> Tensor:
        """The factor on the gradients. A spike would swell the moments. NaN and inf give 0."""
        norm = (shards.total_norm if self._sharded else nn.utils.get_total_norm)(gradients).float()
        usual = (
            norm.new_zeros(()) if self._run.usual_norm is None else self._run.usual_norm.to(norm)
        )
        allowed = torch.where(usual > 0, torch.minimum(norm, _SPIKE * usual), norm)
        lasting = torch.where(usual > 0, allowed.lerp(usual, _NORM_MEMORY), allowed)
        finite = norm.isfinite()
        self._run.usual_norm = torch.where(finite & (norm > 0), lasting, usual)
        return torch.where(finite, (allowed / norm).nan_to_num(1.0), 0.0)

    def _update_whiteners(
        self, learning: list[Entry], gradients: list[Tensor], factor: Tensor
    ) -> None:
        run = self._run
        if new := [entry for entry in learning if entry.position not in run.whiteners]:
            run.uses = run.uses or self._counter.uses()
            self._counter.stop()
            setup.plan_whitening(run, new, self._model, self._tables)
        run.steps, share, due = run.steps + 1, factor.square(), []
        for entry, gradient in zip(learning, gradients, strict=True):
            if (whitener := run.whiteners[entry.position]).looks_at(run.steps):
                whole = shards.whole(gradient) if self._sharded else gradient
                due += whitener.see(whole, run.steps, share)
        refresh(due)

    def _direction(self, entry: Entry, gradient: Tensor) -> Tensor:
        """Never the gradient itself, since the fused step scales its input in place."""
        whitener = self._run.whiteners[entry.position]
        if not any(whitener.sides) or entry.position in self._run.constrained:
            return self._local(gradient).clone()
        if self._sharded:
            return shards.part_for(entry.weight, whitener.whiten(shards.whole(gradient)))
        return whitener.whiten(gradient)

    def _propose(
        self, learning: list[Entry], gradients: list[Tensor], factor: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Each weight's step, which waits in its gradient's memory, and its drop with its slope."""
        steps, rows = [], []
        for group in self.param_groups:
            members = [(e, g) for e, g in zip(learning, gradients, strict=True) if e.group is group]
            directions = [_like(self._local(e.weight), self._direction(e, g)) for e, g in members]
            states = [self.state[entry.weight] for entry, _ in members]
            proposed = self._adam(group, directions, states, factor)
            for (entry, gradient), step in zip(members, proposed, strict=True):
                gradient = _like(step, self._local(gradient))
                rows.append(self._complete(entry, gradient, step))
                steps.append(gradient.copy_(step))
        return steps, rows

    def _complete(self, entry: Entry, gradient: Tensor, step: Tensor) -> Tensor:
        """Give Adam's step any size of its own, and its decay. Returns its drop and the slope."""
        run, group, state = self._run, entry.group, self.state[entry.weight]
        weight = self._local(entry.weight)
        if "stride" in state:
            step.mul_(self._local(state["stride"])).div_(run.typical)
        if entry.position in run.constrained:  # the loop will undo the steps of masked weights
            gradient = gradient * (weight != 0)
        row = torch.stack([-_dot(gradient, step), _dot(gradient, self._local(state["average"]))])
        shrink = 0 if is_fixed(group, "weight_decay") else group["lr"] * group["weight_decay"]
        if shrink and entry.position in run.decayed:
            _add_decay(step, weight, self._local(state.get("start", 0)), shrink)
        return row

    def _adam(
        self, group: dict[str, Any], directions: list[Tensor], states: list[Any], factor: Tensor
    ) -> list[Tensor]:
        """Its steps, as those of weights that are zero. A `factor` of 0 changes nothing."""
        steps = [torch.zeros_like(direction) for direction in directions]
        adamw(
            steps,
            directions,
            [self._local(state["exp_avg"]) for state in states],
            [self._local(state["exp_avg_sq"]) for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            grad_scale=factor.reciprocal(),
            found_inf=(factor == 0).float(),
            amsgrad=False,
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            lr=float(group["lr"]),
            weight_decay=0.0,
            eps=group["eps"],
            maximize=False,
        )
        return steps

    def _sum(self, rows: list[Tensor], weights: list[Tensor]) -> Tensor:
        if self._sharded:
            return shards.sum_over_shards(rows, weights)
        return torch.stack([row.to(rows[0].device) for row in rows]).sum(dim=0)

    def _apply(
        self, learning: list[Entry], steps: list[Tensor], scale: Tensor, taken: Tensor
    ) -> None:
        """`scale` shortens the steps. `taken` is False for a gradient that is not finite."""
        for (_, group, weight), step in zip(learning, steps, strict=True):
            now, state = self._local(weight), self.state[weight]
            step.mul_(scale.to(now.device))
            if is_fixed(group, "weight_decay") and (shrink := group["lr"] * group["weight_decay"]):
                step.addcmul_(now, taken.to(now), value=-shrink)
            now.add_(step)
            self._local(state["average"]).lerp_(step, taken.to(now) / STEP_MEMORY)
            if "stride" in state:
                _adapt_step_size(
                    now, {k: self._local(v) for k, v in state.items()}, self._run.typical
                )

    @torch.no_grad()
    def find_constraints(self) -> None:
        """Before a step: which matrices does the loop mask or clamp? This waits for the device.

        Whitening would mix the gradients of the weights that are held into the steps of the rest,
        and the run would settle in the wrong place.
        """
        held = [e for e in self._entries() if self.state.get(e.weight) and e.weight.dim() > 1]
        if not held:
            return
        rows = torch.zeros(len(held), len(held), device=self._local(held[0].weight).device)
        for i, entry in enumerate(held):
            if (size := self._local(entry.weight).abs()).numel():
                pushed = self._local(self.state[entry.weight]["average"]) != 0
                rows[i, i] = (((size == 0) | (size == size.max())) & pushed).sum()
        counts = zip(held, self._sum(list(rows), [e.weight for e in held]).tolist(), strict=True)
        self._run.constrained = [e.position for e, n in counts if n > 2 + 0.01 * e.weight.numel()]

    @torch.no_grad()
    def recover(self, blew_up: bool, not_finite: int, may_undo: bool) -> None:
        """After a step, from what the controller has found. `not_finite` counts losses in a row.

        `may_undo` is False once the run has ended, or with back_off=False.
        """
        run = self._run
        if blew_up:
            self._add_recent_steps(-1)
            self._forget_moments()
            run.usual_norm, run.whiteners = None, {}
        elif may_undo and not_finite and not_finite % _PATIENCE == 0 and not run.nan_stage:
            self._add_recent_steps(-1)
            run.nan_stage = 1
        if not_finite or run.steps % _REPAIR_EVERY == 1:
            self._repair_statistics()

    def _add_recent_steps(self, sign: float) -> None:
        """A `sign` of -1 undoes them, and 1 redoes them. What the loop did to the weights stays."""
        for weight, state in self.state.items():
            if state and weight.requires_grad:
                self._local(weight).add_(self._local(state["average"]), alpha=sign * STEP_MEMORY)
        for layer in self._model.modules():  # FSDP2 may keep a whole copy
            getattr(layer, "reshard", tuple)()

    def _forget_moments(self) -> None:
        for state in filter(None, self.state.values()):
            for key in ("step", "exp_avg", "exp_avg_sq", "average"):
                state[key].zero_()

    def _diagnose_nan(self, finite: bool) -> bool:
        """Are our steps to blame for NaN, or the batches? Returns whether to take this step.

        They are if it comes and goes with them. Stage 1 has the recent steps undone, and expects a
        finite gradient. Stage 2 has them redone, and expects NaN. Stage 3 is like the first. Any
        other result clears them, and training resumes. This waits for the device.
        """
        run, stage = self._run, self._run.nan_stage
        if stage == 2 and finite:
            run.nan_stage = 0
            return True
        if stage == 3 and finite:
            self._forget_moments()
            return True
        self._add_recent_steps(-1 if stage == 2 else 1)
        run.nan_stage = stage + 1 if stage == 2 or finite else 0
        return False

    def _repair_statistics(self) -> None:
        """A batch with a NaN would leave it in batch norm for good, though its step is skipped."""
        names = ("running_mean", "running_var")
        if buffers := [b for name, b in self._model.named_buffers() if name.endswith(names)]:
            now = torch.cat([b.flatten().to(buffers[0].device, torch.float32) for b in buffers])
            last = self._run.statistics
            last = last if last is not None and last.shape == now.shape else torch.ones_like(now)
            self._run.statistics = now = now.where(now.isfinite(), last.to(now.device))
            for buffer, part in zip(buffers, now.split([b.numel() for b in buffers]), strict=True):
                buffer.copy_(part.view_as(buffer))

    def forget(self) -> None:
        """For a new run of the same model."""
        self.state.clear()
        self._run = Run()


def _like(weight: Tensor, values: Tensor) -> Tensor:
    """Laid out in memory as the weight is: a fused step takes no notice of strides."""
    if (values.stride(), values.dtype) == (weight.stride(), weight.dtype):
        return values
    return weight.new_empty_strided(weight.shape, weight.stride()).copy_(values)


def _dot(one: Tensor, other: Tensor) -> Tensor:
    if one.is_contiguous() and one.dtype != torch.bfloat16:
        return torch.dot(one.view(-1), other.view(-1)).float()
    return (one * other).sum(dtype=torch.float32)


def _add_decay(step: Tensor, weight: Tensor, start: Tensor, shrink: float) -> None:
    """Pilot's own decay, toward the `start` of a pretrained weight and otherwise toward zero.

    It moves no weight by more than half of a typical step. So it shrinks what the gradient's noise
    leaves in doubt, and cannot hold a weight against a steady gradient.
    """
    most = _MOST_DECAY * step.abs().mean()
    step.add_((start - weight).mul_(shrink).clamp_(-most, most))


def _adapt_step_size(weight: Tensor, state: dict[str, Tensor], typical: float) -> None:
    """A scalar's steps lengthen while its gradient keeps its sign, and shorten in noise."""
    first, stride = state["first_size"], state["stride"]
    steadiness = (state["exp_avg"].abs() / state["exp_avg_sq"].sqrt()).nan_to_num_(_STEADY)
    stride.mul_((_STEP_SIZE_PACE * (steadiness.clamp_(max=1) - _STEADY)).exp_())
    stride.clamp_(first.clamp(max=typical), torch.maximum(first, weight.abs()).clamp_(min=typical))
