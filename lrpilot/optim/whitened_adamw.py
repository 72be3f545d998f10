"""AdamW on whitened gradients, whose step is measured before it is taken."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lrpilot.control.band import STEP_MEMORY
from lrpilot.errors import UserError
from lrpilot.optim import budget, constants, moments, norm_statistics, origin
from lrpilot.optim.clipping import clipping
from lrpilot.optim.shards import local_part, part_for, sum_over_shards
from lrpilot.optim.stored import Run
from lrpilot.optim.user_clipping import ClippingMeter
from lrpilot.optim.whitening import Whitener, refresh

DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-15, "weight_decay": 0.0}
_TOWARD_START = 10.0  # pretrained weights move that much less, and lose nothing by going back


class _Entry(NamedTuple):
    position: int
    group: dict[str, Any]
    weight: Any


class WhitenedAdamW(Optimizer):
    """`tables` names the model's embeddings.

    No step's predicted drop exceeds `most_drop`. Afterwards `measured` holds the drop that it would
    have had, and the slope along the steps before it, and `clipped` what `ClippingMeter` found.
    """

    def __init__(
        self, groups: list[dict[str, Any]], model: nn.Module, tables: Collection[str]
    ) -> None:
        super().__init__(groups, dict(DEFAULTS))
        self._model, self._tables = model, set(tables)
        self._run: Run | None = None
        self._built_with = len(self._entries())  # weights; later ones need not be the model's
        self._attach()

    def _attach(self) -> None:
        self._counter, self.clipping_meter = budget.UseCounter(self._model), ClippingMeter(self)
        self.most_drop = math.inf
        self.measured: Tensor | None = None
        self.clipped: Tensor | None = None
        self._layers: set[int] = set()  # the ids of the weights that belong to a layer
        if self._run and self._run.uses:
            self._counter.stop()

    def __getstate__(self) -> dict[str, Any]:
        own = ("_model", "_tables", "_run", "_built_with")
        return super().__getstate__() | {key: getattr(self, key) for key in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` comes here too, with the groups and the state alone."""
        super().__setstate__(state)
        if "_model" in state:
            self._attach()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for weight in self.param_groups[-1]["params"]:
            moments.check(weight)

    def _entries(self) -> list[_Entry]:
        pairs = ((group, weight) for group in self.param_groups for weight in group["params"])
        return [_Entry(i, *pair) for i, pair in enumerate(pairs)]

    def _names(self) -> dict[int, str]:
        return {id(weight): name for name, weight in self._model.named_parameters()}

    def decay_unit(self) -> float:
        """One over the size of the weights that the decay has to answer."""
        weights, names = origin.learning(self.param_groups), self._names()
        if origin.looks_trained(weights):
            return _TOWARD_START / origin.typical_size(weights)
        tables = [weight for weight in weights if names.get(id(weight)) in self._tables]
        layers = [weight for weight in weights if names.get(id(weight)) not in self._tables]
        return 1 / origin.typical_size(layers, tables)

    @property
    def pretrained(self) -> bool:
        return bool(self._run and self._run.trained)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        """For a subclass too: torch wraps each class's `step`, so its hooks would run twice."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._update()
        return loss

    @torch.no_grad()
    def _update(self) -> None:
        learning = [entry for entry in self._entries() if entry.weight.grad is not None]
        self.measured = self.clipped = None
        if self._run is None:
            self._check_weights()
        if not learning:
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise UserError(
                "Pilot's step cannot be captured in a CUDA graph. Capture the forward and backward "
                "pass, and call step() outside."
            )
        with torch.autocast(learning[0].weight.device.type, enabled=False):
            if not (self._run and self._run.steps):
                self._begin(learning)
            run = self._run
            assert run
            if fresh := [entry for entry in learning if not self.state.get(entry.weight)]:
                self._take_in(run, fresh)
            # torch.distributed.checkpoint makes an optimizer's state by a step at a rate of 0.
            if any(group["lr"] for group in self.param_groups):
                self.clipped = self.clipping_meter.take()
                self._descend(run, learning)

    def _check_weights(self) -> None:
        names, own = self._names(), [entry.weight for entry in self._entries()[: self._built_with]]
        if any(id(weight) not in names or hasattr(weight, "_fsdp_flattened") for weight in own):
            raise UserError(
                "Pilot's weights are no longer the model's. Build Pilot after fully_shard, and "
                "after any change of layers. Under DeepSpeed or FSDP1, use PilotLR with AdamW."
            )

    def _begin(self, learning: list[_Entry]) -> None:
        """Any state so far was made by a step at a rate of 0, perhaps for other first weights."""
        self.state.clear()
        self._run = Run(False, origin.typical_size([entry.weight for entry in learning]))

    def _take_in(self, run: Run, fresh: list[_Entry]) -> None:
        """Make the state of weights that have their first gradient."""
        names, has_layers = self._names(), any(e.weight.dim() > 1 for e in self._entries())
        trained = origin.looks_trained([entry.weight for entry in fresh])
        run.trained |= trained
        for _, group, weight in fresh:
            matrix, name = moments.is_matrix(group, weight), names.get(id(weight), "")
            self.state[weight] = moments.first_state(weight, keeps_start=matrix and trained)
            if not matrix and (constants.is_constant(name, weight) or not has_layers):
                self.state[weight] |= constants.first_state(weight, run.typical)
        self._layers.clear()

    def _agreed(self, uses: dict[str, float]) -> dict[str, float]:
        """Ranks that share weights must whiten alike, though their batches differ in size."""
        return uses

    def _plan(self, run: Run, new: list[_Entry]) -> None:
        """Give each of these weights a whitener, which may have nothing to do."""
        run.uses = run.uses or self._agreed(self._counter.uses())
        self._counter.stop()
        names, layers = self._names(), dict(self._model.named_modules())

        def shape(group: dict[str, Any], weight: Any) -> budget.Matrix:
            if not moments.is_matrix(group, weight):
                return budget.Matrix(1, 1, 0, False)
            layer = (name := names.get(id(weight), "*.")).rpartition(".")[0]
            uses, table = run.uses.get(layer, run.uses["*"]), name in self._tables
            output = group.get("role") == "output"
            return budget.as_matrix(weight, layers.get(layer), uses, table, output)

        matrices = [shape(group, weight) for _, group, weight in new]
        # With the two moments, the average and any start, the state is at most twice AdamW's.
        room = sum(entry.weight.numel() for entry in new) * (0.49 if run.trained else 0.99)
        chosen = budget.choose_ranks(matrices, room)
        for (i, _, weight), matrix, ranks in zip(new, matrices, chosen, strict=True):
            run.whiteners[i] = Whitener.blank(weight, matrix.height, ranks)

    def _is_of_layer(self, weight: Tensor) -> bool:
        """A plain parameter may hold positions or colours, for which zero means nothing."""
        if not self._layers:
            self._layers = {0} | {key for key, name in self._names().items() if "weight" in name}
        return id(weight) in self._layers

    def _descend(self, run: Run, learning: list[_Entry]) -> None:
        if new := [entry for entry in learning if entry.position not in run.whiteners]:
            self._plan(run, new)
        gradients = {i: w.grad.to_dense() if w.grad.is_sparse else w.grad for i, _, w in learning}
        factor, run.usual_norm = clipping(list(gradients.values()), run.usual_norm)
        run.steps, share, whiteners = run.steps + 1, factor.square(), run.whiteners
        refresh(s for i in gradients for s in whiteners[i].see(gradients[i], run.steps, share))
        if run.on_trial and not self._end_trial(run, factor):
            return
        # Each step waits in its gradient's memory until all have been measured.
        steps = {i: part_for(local_part(w), local_part(gradients[i])) for i, _, w in learning}
        # The loop will undo the steps of masked weights, so those count for nothing.
        free = {i: steps[i] * (local_part(w) != 0) for i, _, w in learning if i in run.constrained}
        free = steps | free
        slopes = [_dot(free[i], local_part(self.state[w]["average"])) for i, _, w in learning]
        drops = {}
        for group in self.param_groups:
            if not (members := [(i, w) for i, own, w in learning if own is group]):
                continue
            directions = [
                steps[i] if i in run.constrained else whiteners[i].direction(w, gradients[i])
                for i, w in members
            ]
            states = [self.state[w] for _, w in members]
            proposed = moments.adam_steps(group, directions, states, factor, run.typical)
            shrink = 0.0 if _has_fixed_decay(group) else group["lr"] * group["weight_decay"]
            for (i, w), step, state in zip(members, proposed, states, strict=True):
                drops[i] = -_dot(free[i], step)
                if shrink and moments.is_matrix(group, w) and self._is_of_layer(w):
                    moments.add_decay(step, local_part(w), state, shrink)
                steps[i].copy_(step)
        rows = [torch.stack(pair) for pair in zip(drops.values(), slopes, strict=True)]
        self.measured = sum_over_shards(rows, [entry.weight for entry in learning])
        length = (self.most_drop / self.measured[0].abs()).nan_to_num(1.0)
        self._take_steps(run, learning, steps, length.clamp(max=1), (factor > 0) / STEP_MEMORY)
        if run.on_trial:
            run.on_trial, self.measured[1] = False, math.inf

    def _take_steps(
        self, run: Run, learning: list[_Entry], steps: dict[int, Tensor], length: Tensor, share: Any
    ) -> None:
        """`length` is the factor on the steps, and `share` is theirs in the moving average."""
        for i, group, weight in learning:
            now, state = local_part(weight), self.state[weight]
            step = steps[i].mul_(length.to(now.device))
            if _has_fixed_decay(group) and (shrink := group["lr"] * group["weight_decay"]):
                step.addcmul_(now, share.to(now), value=-shrink * STEP_MEMORY)
            now.add_(step)
            local_part(state["average"]).lerp_(step, share.to(now))
            if "stride" in state:
                constants.adapt(now, state, run.typical)

    @torch.no_grad()
    def _retrace(self, sign: float) -> None:
        """Undo our recent steps, with a `sign` of -1. What the loop did to the weights stays."""
        for weight, state in self.state.items():
            if state and weight.requires_grad:
                local_part(weight).add_(local_part(state["average"]), alpha=sign * STEP_MEMORY)
        for layer in self._model.modules():  # FSDP2 may keep a whole copy
            getattr(layer, "reshard", tuple)()

    def go_back(self) -> None:
        """After a blow-up: to before the recent steps, and without the moments that it swelled."""
        if run := self._run:
            self._retrace(-1)
            for state in filter(None, self.state.values()):
                moments.forget(state)
            run.usual_norm, run.whiteners = None, {}

    def try_going_back(self) -> None:
        """Where no loss is finite any more, the next batch shows whether our steps are to blame."""
        if (run := self._run) and not run.on_trial:
            self._retrace(-1)
            run.on_trial = True

    def _end_trial(self, run: Run, factor: Tensor) -> bool:
        """Returns whether going back has helped. If not, the weights return. This waits."""
        if not factor:
            self._retrace(1)
            run.on_trial = False
        for state in filter(None, self.state.values()) if run.on_trial else ():
            moments.forget(state)
        return run.on_trial

    @torch.no_grad()
    def find_constraints(self) -> None:
        """Before a step: which matrices does the loop mask or clamp? This waits for the device.

        Whitening would mix the gradients of the weights that are held into the steps of the rest,
        and the run would settle in the wrong place.
        """
        held = [e for e in self._entries() if self.state.get(e.weight) and e.weight.dim() > 1]
        if (run := self._run) is None or not held:
            return
        rows = torch.zeros(len(held), len(held), device=local_part(held[0].weight).device)
        for i, entry in enumerate(held):
            size, state = local_part(entry.weight).abs(), self.state[entry.weight]
            if size.numel():
                pinned = (size == 0) | (size == size.max())
                rows[i, i] = (pinned & (local_part(state["average"]) != 0)).sum()
        counts = sum_over_shards(list(rows), [entry.weight for entry in held]).tolist()
        pairs = zip(held, counts, strict=True)
        run.constrained = [e.position for e, count in pairs if count > 2 + 0.01 * e.weight.numel()]

    def repair_statistics(self) -> None:
        if run := self._run:
            run.statistics = norm_statistics.repaired(self._model, run.statistics)

    def forget(self) -> None:
        """For a new run of the same model."""
        self.state.clear()
        self._run = None


def _has_fixed_decay(group: dict[str, Any]) -> bool:
    return moments.is_fixed(group, "weight_decay")


def _dot(one: Tensor, other: Tensor) -> Tensor:
    if one.is_contiguous() and one.dtype != torch.bfloat16:
        return torch.dot(one.view(-1), other.view(-1)).float()
    return (one * other).sum(dtype=torch.float32)
