"""AdamW on whitened gradients, which keeps an average of the weights to end on or go back to."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from lrpilot.errors import UserError
from lrpilot.optim import budget, constants, keeping, moments, origin
from lrpilot.optim.clipping import clipping
from lrpilot.optim.shards import local_part
from lrpilot.optim.stored import Run, own_state_from, run_from, taken_apart
from lrpilot.optim.whitening import Whitener, refresh

_DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-15, "weight_decay": 0.0}
_TOWARD_START = 10.0  # pretrained weights move that much less, and lose nothing by going back
_STATISTICS = ("running_mean", "running_var")


class _Entry(NamedTuple):
    position: int
    group: dict[str, Any]
    weight: Any


class WhitenedAdamW(Optimizer):
    """`tables` names the model's embeddings. Whoever sets the rates calls `keep` after a step."""

    def __init__(
        self, groups: list[dict[str, Any]], model: nn.Module, tables: Collection[str]
    ) -> None:
        super().__init__(groups, dict(_DEFAULTS))
        self._model, self._tables, self._counter = model, set(tables), budget.UseCounter(model)
        self._run: Run | None = None
        self._built_with = len(self._entries())  # weights; later ones need not be the model's

    def __getstate__(self) -> dict[str, Any]:
        own = ("_model", "_tables", "_counter", "_run", "_built_with")
        return super().__getstate__() | {key: getattr(self, key) for key in own}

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
        weights, names = [entry.weight for entry in self._entries()], self._names()
        if origin.looks_trained(weights):
            return _TOWARD_START / origin.typical_size(weights)
        tables = [weight for weight in weights if names.get(id(weight)) in self._tables]
        layers = [weight for weight in weights if names.get(id(weight)) not in self._tables]
        return 1 / origin.typical_size(layers, tables)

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
                self._begin()
            run = self._run
            assert run
            if fresh := [entry for entry in learning if not self.state.get(entry.weight)]:
                self._take_in(run, fresh)
            # torch.distributed.checkpoint makes an optimizer's state by a step at a rate of 0.
            if any(group["lr"] for group in self.param_groups):
                self._descend(run, learning)

    def _check_weights(self) -> None:
        names, own = self._names(), [entry.weight for entry in self._entries()[: self._built_with]]
        if any(id(weight) not in names or hasattr(weight, "_fsdp_flattened") for weight in own):
            raise UserError(
                "Pilot's weights are no longer the model's. Build Pilot after fully_shard, and "
                "after any change of layers. Under DeepSpeed or FSDP1, use PilotLR with AdamW."
            )

    def _begin(self) -> None:
        """Any state so far was made by a step at a rate of 0, perhaps for other first weights."""
        weights = [entry.weight for entry in self._entries()]
        self.state.clear()
        self._run = Run(origin.looks_trained(weights), origin.typical_size(weights))

    def _take_in(self, run: Run, fresh: list[_Entry]) -> None:
        """Make the state of weights that have their first gradient."""
        names, has_layers = self._names(), any(e.weight.dim() > 1 for e in self._entries())
        for _, group, weight in fresh:
            matrix, name = moments.is_matrix(group, weight), names.get(id(weight), "")
            self.state[weight] = moments.first_state(weight, keeps_start=matrix and run.trained)
            if not matrix and (constants.is_constant(name, weight) or not has_layers):
                self.state[weight] |= constants.first_state(weight, run.typical)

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

    def _descend(self, run: Run, learning: list[_Entry]) -> None:
        if new := [entry for entry in learning if entry.position not in run.whiteners]:
            self._plan(run, new)
        gradients = {i: w.grad.to_dense() if w.grad.is_sparse else w.grad for i, _, w in learning}
        factor, run.usual_norm = clipping(list(gradients.values()), run.usual_norm)
        run.steps, share, whiteners = run.steps + 1, factor.square(), run.whiteners
        refresh(s for i in gradients for s in whiteners[i].see(gradients[i], run.steps, share))
        for group in self.param_groups:
            entries = [
                (local_part(w.detach()), whiteners[i].direction(w, gradients[i]), self.state[w])
                for i, own, w in learning
                if own is group
            ]
            if entries:
                moments.step(group, entries, factor, run.typical)

    def _slots(self, run: Run) -> tuple[keeping.Slots, keeping.Slots]:
        """Of the weights that have learned, and of the running statistics of norms."""
        buffers = [b for name, b in self._model.named_buffers() if name.endswith(_STATISTICS)]
        for i, buffer in enumerate(buffers):
            state = run.statistics.get(i) or {"average": buffer.nan_to_num(1.0, 1.0, 1.0)}
            run.statistics[i] = state | {"average": state["average"].to(buffer)}
        weights = [(w, self.state[w]) for _, _, w in self._entries() if self.state.get(w)]
        return weights, [(buffer, run.statistics[i]) for i, buffer in enumerate(buffers)]

    @torch.no_grad()
    def keep(self, left: float) -> None:
        """Count the present weights as sound, with `left` steps to come."""
        if (run := self._run) and (share := run.keeper.take_share(run.steps, left)):
            keeping.average(*self._slots(run), share)

    def go_back(self) -> None:
        """After a blow-up: to the average, and without the moments that it swelled."""
        if run := self._run:
            self.settle(on_best=False)
            for state in filter(None, self.state.values()):
                moments.forget(state)
            run.usual_norm, run.whiteners = None, {}

    def forget(self) -> None:
        """For a new run of the same model."""
        self.state.clear()
        self._run = None

    def note_validation(self, loss: float) -> None:
        if run := self._run:
            weights, statistics = self._slots(run)
            run.keeper.validate(weights + statistics, run.steps, loss)

    def best_step(self) -> int | None:
        """That of the weights which validated best, if they are better than the present ones."""
        run = self._run
        return run.keeper.best_at if run and run.keeper.prefers_best(run.steps) else None

    def settle(self, on_best: bool) -> None:
        """Put the best weights into the model, or else the average."""
        if run := self._run:
            weights, statistics = self._slots(run)
            keeping.restore(weights + statistics, "best" if on_best else "average")
            for layer in self._model.modules():  # FSDP2 keeps a whole copy after a validation
                getattr(layer, "reshard", tuple)()

    def state_dict(self) -> dict[str, Any]:
        """torch.distributed.checkpoint keeps the groups, and takes a tuple as one value."""
        state = super().state_dict()
        state["state"], apart = taken_apart(state["state"])
        state["param_groups"][0]["pilot"] = (self._shared_state() | {"apart": apart},)
        return state

    def _shared_state(self) -> dict[str, Any]:
        return {"run": self._run and dataclasses.asdict(self._run)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        first, *others = state_dict["param_groups"]
        if "pilot" not in first:
            raise UserError(
                "This is not the state of a Pilot. To go on from another optimizer's run, load the "
                "model alone."
            )
        groups = [{key: first[key] for key in first if key != "pilot"}, *others]
        super().load_state_dict(state_dict | {"state": {}, "param_groups": groups})
        (shared,), keys = first["pilot"], (key for group in groups for key in group["params"])
        trained = bool(shared["run"] and shared["run"]["trained"])
        for (i, group, weight), key in zip(self._entries(), keys, strict=True):
            if saved := state_dict["state"].get(key):
                saved = saved | shared["apart"].get(i, {})
                keeps_start = trained and moments.is_matrix(group, weight)
                self.state[weight] = own_state_from(saved, weight, keeps_start)
        self._load_shared(shared)

    def _load_shared(self, shared: dict[str, Any]) -> None:
        weights = [entry.weight for entry in self._entries()]
        has_best = any("best" in state for state in self.state.values())
        self._run = shared["run"] and run_from(shared["run"], weights, has_best)
        if self._run and self._run.uses:
            self._counter.stop()
