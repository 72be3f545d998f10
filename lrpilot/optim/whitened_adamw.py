"""AdamW on whitened gradients, which keeps an average of the weights to end on or go back to."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from lrpilot.control.controls import VECTOR_ROLES
from lrpilot.errors import UserError
from lrpilot.optim import constants, keeping, origin, whitening
from lrpilot.optim.budget import Matrix, UseCounter, choose_ranks
from lrpilot.optim.shards import is_sharded, local_part, part_for, whole
from lrpilot.optim.whitening import Side

_DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-15, "weight_decay": 0.0}
_YOUNG, _SEE_EVERY, _REFRESH_EVERY = 5, 2, 10  # steps; a young sketch does both at every one
_MOST_SHRINK = 0.2
_SPIKE, _NORM_MEMORY = 4.0, 0.9  # a gradient is cut to this many times the usual norm


@dataclasses.dataclass
class _Whitener:
    height: int  # of the gradient, as a matrix
    sides: list[Side | None]  # among its rows, and among its columns
    age: int = 0


@dataclasses.dataclass
class _Run:
    """What is alike on all ranks. Whiteners and averaged statistics go by a tensor's position."""

    trained: bool
    typical: float
    steps: int = 0
    usual_norm: Tensor | None = None
    whiteners: dict[int, _Whitener] = dataclasses.field(default_factory=dict)
    uses: dict[str, float] = dataclasses.field(default_factory=dict)
    statistics: dict[int, dict[str, Tensor]] = dataclasses.field(default_factory=dict)
    keeper: keeping.Keeper = dataclasses.field(default_factory=keeping.Keeper)


class WhitenedAdamW(Optimizer):
    """`tables` names the model's embeddings. Whoever sets the rates calls `keep` after a step."""

    def __init__(
        self, groups: list[dict[str, Any]], model: nn.Module, tables: Collection[str]
    ) -> None:
        super().__init__(groups, dict(_DEFAULTS))
        self._model, self._tables = model, set(tables)
        self._counter: UseCounter | None = UseCounter(model)
        self._run: _Run | None = None

    def __getstate__(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in ("_model", "_tables", "_run")}
        return super().__getstate__() | own | {"_counter": None}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for weight in self.param_groups[-1]["params"]:
            _check(weight)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._update()
        return loss

    def _weights(self) -> Iterator[tuple[int, dict[str, Any], Tensor]]:
        pairs = ((group, weight) for group in self.param_groups for weight in group["params"])
        return ((i, *pair) for i, pair in enumerate(pairs))

    def _agreed(self, uses: dict[str, float]) -> dict[str, float]:
        """Ranks that share weights must whiten alike, though their batches differ in size."""
        return uses

    @torch.no_grad()
    def _update(self) -> None:
        learning = [entry for entry in self._weights() if entry[2].grad is not None]
        if not learning:
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise UserError(
                "Pilot's step cannot be captured in a CUDA graph. Capture the forward and backward "
                "pass, and call step() outside."
            )
        with torch.autocast(learning[0][2].device.type, enabled=False):
            if fresh := [entry for entry in learning if not self.state.get(entry[2])]:
                self._take_in(fresh)
            # torch.distributed.checkpoint makes an optimizer's state by a step at a rate of 0.
            if any(group["lr"] for group in self.param_groups):
                self._descend(learning)

    def _take_in(self, fresh: list[tuple[int, dict[str, Any], Tensor]]) -> None:
        """Make the state of weights that have their first gradient."""
        everything = [weight for _, _, weight in self._weights()]
        names = {id(weight): name for name, weight in self._model.named_parameters()}
        if self._run is None:
            if not any(id(weight) in names for weight in everything):
                raise UserError(
                    "Pilot's weights are no longer the model's, as under DeepSpeed or FSDP1. Shard "
                    "with FSDP2's fully_shard, and build Pilot after that."
                )
            self._run = _Run(origin.looks_trained(everything), origin.typical_size(everything))
        has_matrices = any(weight.dim() > 1 for weight in everything)
        for _, group, weight in fresh:
            _check(weight)
            state = self.state[weight]
            state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
            state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(weight) for _ in range(2))
            state["average"] = weight.detach().clone()
            of_layer = names.get(id(weight), "").rpartition(".")[2].startswith(("weight", "bias"))
            small = weight.numel() <= constants.MOST_NUMBERS and not of_layer
            if _is_matrix(group, weight):
                state |= {"start": weight.detach().bfloat16().clone()} if self._run.trained else {}
            elif small or not has_matrices:
                state["first_size"] = constants.first_size(weight, self._run.typical)
                state["stride"] = state["first_size"].clone()

    def _plan(self, run: _Run, new: list[tuple[int, dict[str, Any], Tensor]]) -> None:
        """Give each of these weights a whitener, which may have nothing to do."""
        if not run.uses:
            run.uses = self._agreed(dict(self._counter.uses()) if self._counter else {"*": 256})
        self._stop_counting()
        names = {id(weight): name for name, weight in self._model.named_parameters()}
        matrices = []
        for _, group, weight in new:
            name = names.get(id(weight), "*.")
            layer, is_table = name.rpartition(".")[0], name in self._tables
            # A kernel has its outputs first. A stack of matrices, as of experts, has them last.
            owner = self._model.get_submodule(layer) if id(weight) in names else None
            stacked = is_table or (weight.dim() == 3 and not isinstance(owner, _ConvNd))
            height = math.prod(weight.shape[: -1 if stacked else 1]) or 1
            uses = run.uses.get(layer, run.uses["*"])
            looked_up = is_table and group.get("role") != "output"
            uses *= 1 / height if looked_up else 1  # a look-up multiplies nothing
            width = weight.numel() // height
            sizes = (height, width) if _is_matrix(group, weight) else (1, 1)
            matrices.append(Matrix(*sizes, uses, looked_up or weight.grad.is_sparse))  # type: ignore[union-attr]
        # With the two moments, the average and any start, the state is at most twice AdamW's.
        room = sum(weight.numel() for _, _, weight in new) * (0.49 if run.trained else 0.99)
        chosen = choose_ranks(matrices, room)
        for (i, _, weight), matrix, ranks in zip(new, matrices, chosen, strict=True):
            like = local_part(weight).new_empty(0, dtype=_exact(weight))
            sizes = (matrix.width, matrix.height)
            sides = [
                Side.blank(n, k, like) if k else None for n, k in zip(sizes, ranks, strict=True)
            ]
            run.whiteners[i] = _Whitener(matrix.height, sides)

    def _stop_counting(self) -> None:
        if self._counter is not None:
            self._counter.stop()

    def _clipping(self, run: _Run, gradients: list[Tensor]) -> Tensor:
        """The factor that cuts a spike, which would swell the moments for long. 0 skips a NaN."""
        norm = _total_norm(gradients)
        usual = norm.new_zeros(()) if run.usual_norm is None else run.usual_norm.to(norm)
        allowed = torch.where(usual > 0, torch.minimum(norm, _SPIKE * usual), norm)
        lasting = torch.where(usual > 0, allowed.lerp(usual, _NORM_MEMORY), allowed)
        run.usual_norm = torch.where(norm.isfinite() & (norm > 0), lasting, usual)
        return torch.where(norm.isfinite(), (allowed / norm).nan_to_num(1.0), 0.0)

    def _descend(self, learning: list[tuple[int, dict[str, Any], Tensor]]) -> None:
        run = self._run
        assert run is not None
        if new := [entry for entry in learning if entry[0] not in run.whiteners]:
            self._plan(run, new)
        gradients: dict[int, Any] = {i: weight.grad for i, _, weight in learning}
        gradients |= {i: grad.to_dense() for i, grad in gradients.items() if grad.is_sparse}
        factor = self._clipping(run, list(gradients.values()))
        whitens = {i: run.whiteners[i] for i in gradients if any(run.whiteners[i].sides)}
        run.steps, due, share = run.steps + 1, [], factor.square()

        def matrix_of(i: int) -> Tensor:
            grad = gradients[i]
            return whole(grad).reshape(whitens[i].height, -1).to(_exact(grad))

        for i, whitener in whitens.items():
            whitener.age += 1
            if (young := whitener.age <= _YOUNG) or run.steps % _SEE_EVERY == 0:
                matrix = matrix_of(i)
                for side, rows in zip(whitener.sides, (matrix, matrix.T), strict=True):
                    if side is not None:
                        side.see(rows, share.to(rows.device))
                        due += [side] * (young or run.steps % _REFRESH_EVERY == 0)
        whitening.refresh(due)

        def direction(i: int, weight: Tensor) -> Tensor:
            if i not in whitens:
                return part_for(local_part(weight), local_part(gradients[i]))
            white = whitening.whitened(matrix_of(i), *whitens[i].sides)
            return part_for(weight, white.view(weight.shape))

        guard = {"grad_scale": factor.reciprocal(), "found_inf": (factor == 0).float()}
        for group in self.param_groups:
            if own := [(w, direction(i, w)) for i, g, w in learning if g is group]:
                self._adam(group, own, guard, run.typical)

    def _adam(
        self,
        group: dict[str, Any],
        pairs: list[tuple[Tensor, Tensor]],
        guard: dict[str, Any],
        typical: float,
    ) -> None:
        rate, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
        states = [self.state[weight] for weight, _ in pairs]
        weights = [local_part(weight.detach()) for weight, _ in pairs]
        if shrink := min(rate * group["weight_decay"], _MOST_SHRINK):
            for weight, state in zip(weights, states, strict=True):
                if "start" in state:
                    weight.lerp_(local_part(state["start"]).to(weight.dtype), shrink)
                elif weight.dim() > 1:
                    weight.mul_(1 - shrink)
        moved = [
            torch.zeros_like(weight) if "stride" in state else weight
            for weight, state in zip(weights, states, strict=True)
        ]
        means, squares = ([local_part(s[key]) for s in states] for key in ("exp_avg", "exp_avg_sq"))
        adamw(
            *(moved, [direction for _, direction in pairs], means, squares, []),
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=rate,
            weight_decay=0.0,
            eps=group["eps"],
            maximize=False,
            **guard,
        )
        for weight, step, state in zip(weights, moved, states, strict=True):
            if step is not weight:
                constants.move(weight, step, state, typical)

    def _slots(self, run: _Run) -> tuple[keeping.Slots, keeping.Slots]:
        """Of the weights that have learned, and of the running statistics of norms."""
        buffers = [b for name, b in self._model.named_buffers() if name.endswith(_STATISTICS)]
        for i, buffer in enumerate(buffers):
            state = run.statistics.setdefault(i, {"average": buffer.nan_to_num(1.0, 1.0, 1.0)})
            state["average"] = state["average"].to(buffer)
        weights = [(w, self.state[w]) for _, _, w in self._weights() if self.state.get(w)]
        return weights, [(buffer, run.statistics[i]) for i, buffer in enumerate(buffers)]

    @torch.no_grad()
    def keep(self, left: float) -> None:
        """Count the present weights as sound, with `left` steps to come."""
        if run := self._run:
            run.keeper.average(*self._slots(run), run.steps, left)

    @torch.no_grad()
    def go_back(self) -> None:
        """After a blow-up: to the average, and without the moments that it swelled."""
        if run := self._run:
            weights, statistics = self._slots(run)
            keeping.restore(weights + statistics, "average")
            for _, state in weights:
                for key in ("step", "exp_avg", "exp_avg_sq"):
                    state[key].zero_()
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

    def state_dict(self) -> dict[str, Any]:
        """torch.distributed.checkpoint keeps the groups, and takes a tuple as one value."""
        state = super().state_dict()
        state["param_groups"][0]["pilot"] = (self._shared_state(),)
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
        # PyTorch would bring these to the weight's type and device.
        apart, saved = ("start", "best"), state_dict["state"]
        plain = {i: {k: v for k, v in s.items() if k not in apart} for i, s in saved.items()}
        super().load_state_dict(state_dict | {"state": plain, "param_groups": groups})
        weights = [weight for _, _, weight in self._weights()]
        for i, weight in zip((i for g in groups for i in g["params"]), weights, strict=True):
            if state := self.state.get(weight):
                state |= {key: state[key].clone() for key in state}
                state["step"] = state["step"].to(weight.device, torch.float32)
                state |= {key: saved[i][key] for key in apart if key in saved[i]}
                state |= {"start": state["start"].to(weight.device)} if "start" in state else {}
        self._load_shared(first["pilot"][0])

    def _load_shared(self, shared: dict[str, Any]) -> None:
        if (saved := shared["run"]) is None:
            self._run = None
            return
        weights, whiteners = [weight for _, _, weight in self._weights()], {}
        for i, old in saved["whiteners"].items():
            place = local_part(weights[i]).device
            sides = [
                side and Side(**{key: part.to(place, copy=True) for key, part in side.items()})
                for side in old["sides"]
            ]
            whiteners[i] = _Whitener(old["height"], sides, old["age"])
        statistics = {
            i: {key: part.clone() for key, part in state.items()}
            for i, state in saved["statistics"].items()
        }
        keeper = keeping.Keeper(**saved["keeper"])
        if not any("best" in state for state in self.state.values()):
            keeper.best_loss = math.inf  # torch.distributed.checkpoint has left them out
        own = {"whiteners": whiteners, "statistics": statistics, "keeper": keeper}
        self._run = _Run(**saved | own)
        if self._run.uses:
            self._stop_counting()


_STATISTICS = ("running_mean", "running_var")


def _exact(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _is_matrix(group: dict[str, Any], weight: Tensor) -> bool:
    return weight.dim() > 1 and weight.numel() > 0 and group.get("role") not in VECTOR_ROLES


def _check(weight: Tensor) -> None:
    if weight.requires_grad and weight.dtype == torch.float16:
        raise UserError(
            "Pilot cannot train float16 weights, whose moments would underflow. Keep the weights "
            "in float32 under torch.autocast, or in bfloat16."
        )
    if weight.requires_grad and weight.is_complex():
        raise UserError(
            "Pilot cannot train complex weights. Store them by torch.view_as_real, or use PilotLR "
            "with AdamW."
        )


def _total_norm(gradients: list[Tensor]) -> Tensor:
    meshes = defaultdict(list)
    for gradient in gradients:
        meshes[gradient.device_mesh if is_sharded(gradient) else None].append(gradient)  # type: ignore[attr-defined]
    norms = [whole(nn.utils.get_total_norm(some, foreach=None)).float() for some in meshes.values()]
    return norms[0] if len(norms) == 1 else torch.stack(norms).norm()
