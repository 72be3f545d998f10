"""Pilot's step: AdamW on whitened gradients, measured before it is taken.

It works on lists of tensors and on flat scratch memory, in the same way on every device.
tests/pilot/literal_step.py has the same step, one weight at a time.
"""

import math
from collections.abc import Callable, Collection
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lrpilot.control.controls import VECTOR_ROLES
from lrpilot.control.guards import STEP_MEMORY
from lrpilot.control.schedule import Controls, OptimizerTraits
from lrpilot.errors import UserError
from lrpilot.optim import budget, chunks, recovery, setup, whitening
from lrpilot.optim.setup import Entry, Run
from lrpilot.optim.shards import is_sharded, local_part
from lrpilot.optim.whitening import Chunk, Scratch

DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-15, "weight_decay": 0.0}
_NORM_MEMORY = 0.9  # of the gradient's usual norm
_LEAST_NORM = 1e-12  # clipped to less, a gradient would sink under Adam's epsilon
_MOST_DECAY = 0.5  # weight decay moves a weight by at most this times its matrix's mean step
_MOST_SHRINK = 0.15  # the share of a weight that a boosted decay may take at once
# After _FIRST_STEPS, the decay of _DECAY_EVERY steps is applied at once, which saves operations.
_FIRST_STEPS, _DECAY_EVERY = 100, 5
_STEADY = 0.4  # a scalar's momentum over its gradient's size; noise gives 0.2, and one sign 1
_STEP_SIZE_PACE = 0.2
_REPAIR_EVERY = 10  # steps
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


def is_fixed(group: dict[str, Any], setting: str) -> bool:
    """Whether the user has chosen a group's "weight_decay" or "momentum", so that it stays."""
    return setting in group.get("fixed", "")


def stored_momentum(group: dict[str, Any]) -> Any:
    return group["betas"][0] if "betas" in group else group.get("momentum")


def settings_of(groups: list[dict[str, Any]]) -> list[tuple[Any, ...]]:
    return [(group, stored_momentum(group), group.get("weight_decay")) for group in groups]


def heed_changes(groups: list[dict[str, Any]], written: list[tuple[Any, ...]]) -> None:
    """Marks a momentum or a weight decay as fixed if the user has changed it since we wrote it."""
    for (group, *now), (same, *then) in zip(settings_of(groups), written, strict=False):
        for name, new, old in zip(("momentum", "weight_decay"), now, then, strict=True):
            # By identity, since the user's 0 may replace one of ours. A load brings new groups.
            changed = (
                new is not old and isinstance(new, float | int) and isinstance(old, float | int)
            )
            if changed and group is same and not is_fixed(group, name):
                group["fixed"] = f"{group.get('fixed', '')} {name}".strip()


class Work(NamedTuple):
    """This rank's parts of those of a chunk's weights that have a gradient."""

    chunk: Chunk
    places: list[int]  # in the chunk
    entries: list[Entry]
    weights: list[Tensor]
    gradients: list[Tensor]  # and later the steps, which wait in their memory
    states: list[dict[str, Tensor]]
    rows: Tensor | None = None  # of a sparse table. The tensors are then copies of those rows

    def of(self, key: str) -> list[Tensor]:
        return [state[key] for state in self.states]

    def among(self, views: list[Tensor]) -> list[Tensor]:
        return views if len(views) == len(self.places) else [views[i] for i in self.places]


class WhitenedAdamW(Optimizer):
    """`tables` names the model's embeddings. A group's "scale" is a factor on its rate."""

    _layout: chunks.Layout | None = None
    _decay_boost = 1.0

    def __init__(
        self, groups: list[dict[str, Any]], model: nn.Module, tables: Collection[str]
    ) -> None:
        super().__init__(groups, dict(DEFAULTS))
        self._model, self._tables, self._run = model, set(tables), Run()
        self._built_with = len(self._entries())  # weights; later ones need not be the model's
        self._counter = budget.UseCounter(model)
        self._sharded = any(is_sharded(entry.weight) for entry in self._entries())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for weight in self.param_groups[-1]["params"]:
            setup.check(weight)

    def _entries(self) -> list[Entry]:
        pairs = ((group, weight) for group in self.param_groups for weight in group["params"])
        return [Entry(i, *pair) for i, pair in enumerate(pairs)]

    def set_controls(self, controls: Controls, max_lr: float = math.inf) -> None:
        self._decay_boost = controls.decay_boost
        for group in self.param_groups:
            group["lr"] = controls.rate_of(group.get("role"), group.get("scale", 1.0), max_lr)
            if controls.momentum is not None and not is_fixed(group, "momentum"):
                group["betas"] = (controls.momentum, group["betas"][1])
            steered = group.get("role") not in VECTOR_ROLES and not is_fixed(group, "weight_decay")
            if controls.weight_decay is not None and steered:
                group["weight_decay"] = controls.weight_decay

    def updated_traits(self, known: OptimizerTraits) -> OptimizerTraits:
        """With those that only the gradients show. A thaw may change them."""
        return known._replace(pretrained=self._run.pretrained, classifies=self._run.classifies)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.descend(math.inf)
        return loss

    @torch.no_grad()
    def descend(self, most_drop: float) -> Tensor | None:
        """Take a step, shortened so that `|gradient . step|` is at most `most_drop`.

        Returns that drop as it would have been, and the slope: the gradient times the moving
        average of the steps before. It never waits for the device, and overwrites the gradients.
        """
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            with torch.autocast(device, enabled=False):
                return self.descend(most_drop)
        if not (works := self._works()):
            return None
        run, by_dtype = self._run, _alike(works)
        clip = self._clip_spike(by_dtype)
        run.steps, run.age = run.steps + 1, run.age + 1
        if run.nan_stage and not recovery.diagnose_nan(self, bool(clip)):
            return None
        if run.age == 1:  # one gradient that is not whitened would swell the second moment for long
            for work in works:
                _whitened(work, clip, sketching=True)
            _refresh(works)
        sketching, refreshing = whitening.due(run.age)
        skipped, sums = 1 - (finite := clip.sign().float()), []
        for some in by_dtype:
            counts = [count for work in some for count in work.of("step")]
            torch._foreach_add_(counts, [finite.to(counts[0])] * len(counts))
            products = [x for work in some for x in self._propose(work, clip, skipped, sketching)]
            sums.append(_precise(torch.stack(products)).view(-1, 2).sum(0))
        signals = _total(sums, by_dtype)
        excess = (signals[0].abs_() / most_drop).fmax(_ONE)  # also 1 for NaN
        for some in by_dtype:
            self._apply(some, excess, finite)
        if refreshing:
            _refresh(works)
        if run.nan_stage:  # the steps were to blame, and an infinite slope rings `BlowUpAlarm`
            run.nan_stage, signals[1] = 0, math.inf
        return signals

    def _works(self) -> list[Work]:
        """One for each chunk that has a gradient, and one for each sparse table."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise UserError(
                "Pilot's step cannot be captured in a CUDA graph. Capture the forward and backward "
                "pass, and call step() outside."
            )
        groups, layout, works = self.param_groups, self._layout, []
        if not self._run.steps:
            setup.check_owner(self._entries()[: self._built_with], self._model)
        learning = {
            (id(w), w.device, w.dtype, w.grad.is_sparse, bool(self.state.get(w)))
            for group in groups
            for w in group["params"]
            if w.grad is not None
        }
        if not learning:
            return []
        settings = [self._run.constrained, *((id(group), len(group["params"])) for group in groups)]
        if not (layout and layout.settings == settings and learning <= layout.weights):
            layout = self._layout = chunks.lay_out(self, settings, learning)
        for chunk in layout.chunks:
            places = [i for i, entry in enumerate(chunk.entries) if entry.weight.grad is not None]
            entries = [chunk.entries[i] for i in places]
            weights = [entry.weight for entry in entries]
            gradients, states = [w.grad for w in weights], [self.state[w] for w in weights]
            if self._sharded:
                weights, gradients = (list(map(local_part, x)) for x in (weights, gradients))
                states = [{key: local_part(state[key]) for key in state} for state in states]
            for i, (place, gradient) in enumerate(zip(places, gradients, strict=True)):
                # A fused step takes no notice of strides.
                if gradient.is_sparse or gradient.stride() != chunk.strides[place]:
                    gradients[i] = _laid_out(gradient.to_dense(), states[i]["exp_avg"])
            works += [Work(chunk, places, entries, weights, gradients, states)] * bool(places)
        _copy_shared_gradients(works)
        tables = (entry for entry in layout.tables if entry.weight.grad is not None)
        return works + [self._on_rows(entry) for entry in tables]

    def _on_rows(self, entry: Entry) -> Work:
        """As in `SparseAdam`, the other rows and their moments stay. This waits for the device."""
        gradient = entry.weight.grad.coalesce()
        rows, values = gradient.indices()[0], gradient.values().contiguous()
        state = {
            k: v.index_select(0, rows) if v.dim() else v
            for k, v in self.state[entry.weight].items()
        }
        chunk, weight = chunks.chunk_of_rows(entry, values, self._run), entry.weight[rows]
        return Work(chunk, [0], [entry], [weight], [values], [state], rows)

    @torch.no_grad()
    def prepare(self) -> list[Entry]:
        """The weights that have a gradient. Those for which it is the first get their state."""
        entries, run = self._entries(), self._run
        learning = [entry for entry in entries if entry.weight.grad is not None]
        if not run.steps:
            self.state.clear()  # any state so far was made for other first weights
        if fresh := [entry for entry in learning if not self.state.get(entry.weight)]:
            self.state.update(setup.first_states(run, fresh, self._model))
            run.decayed = setup.decayed(entries, self._model)
        return learning

    def _clip_spike(self, by_dtype: list[list[Work]]) -> Tensor:
        """The factor on the gradients. A spike would swell the moments. NaN and inf give 0."""
        lists = ([gradient for work in some for gradient in work.gradients] for some in by_dtype)
        norms = [_precise(torch.stack(torch._foreach_norm(gradients))) for gradients in lists]
        norm = _total([torch.dot(each, each) for each in norms], by_dtype).sqrt_()
        run = self._run
        # `most_norm` is SPIKE times a moving average of the clipped norms that were not tiny.
        most = torch.full_like(norm, math.inf) if run.most_norm is None else run.most_norm.to(norm)
        factor = (most / norm).clamp_(max=1).nan_to_num_(0.0)
        latest = norm.mul_(factor).mul_(setup.SPIKE)
        smoothed = latest.lerp(most, _NORM_MEMORY).where(most < math.inf, latest)
        run.most_norm = smoothed.where(latest > _LEAST_NORM, most)
        return factor

    def _propose(self, work: Work, clip: Tensor, skipped: Tensor, sketching: bool) -> list[Tensor]:
        """Overwrites the gradients with steps. Returns gradient . step and gradient . average."""
        run, scratch, steps = self._run, _whitened(work, clip, sketching), work.gradients
        gradients, directions = work.among(scratch.gradients), work.among(scratch.directions)
        torch._foreach_zero_(steps)  # fused AdamW takes them for weights, and so leaves its step
        _adam(work, directions, skipped.to(scratch.gradient.device))
        rates = [float(entry.group["lr"]) for entry in work.entries]
        if scalars := [i for i, state in enumerate(work.states) if "stride" in state]:
            step_sizes = [work.states[i]["stride"] for i in scalars]
            torch._foreach_mul_([steps[i] for i in scalars], step_sizes)
            rates = [rate / run.typical if i in scalars else rate for i, rate in enumerate(rates)]
        torch._foreach_mul_(steps, rates)

        if held := [i for i, entry in enumerate(work.entries) if entry.position in run.constrained]:
            masks = torch._foreach_sign([work.weights[i] for i in held])
            torch._foreach_abs_(masks)  # the loop will undo the steps of the weights that it masks
            torch._foreach_mul_([gradients[i] for i in held], masks)
        torch._foreach_copy_(directions, steps)
        change = torch.dot(scratch.gradient, scratch.direction)
        torch._foreach_mul_(gradients, work.of("average"))
        products = [change, scratch.gradient.sum()]
        every = _DECAY_EVERY if run.steps > _FIRST_STEPS and work.rows is None else 1
        if run.steps % every == 0:
            self._add_decay(work, scratch, every)
        return products

    def _add_decay(self, work: Work, scratch: Scratch, times: int) -> None:
        """Pilot's own decay, toward the "start" of a pretrained weight and otherwise toward zero.

        It moves no weight by more than half of a typical step. So it shrinks what the gradient's
        noise leaves in doubt, and cannot hold a weight against a steady gradient.

        Memorising is such a gradient. So a boost lifts that limit by its square, and counts twice
        for the output layer, which sets how sure the predictions are.
        """
        decayed, chunk, boost = set(self._run.decayed), work.chunk, self._decay_boost
        shrinks = [
            times * _shrink_of(group, boost, times) * (position in decayed)
            for position, group, _ in work.entries
        ]
        if not any(shrinks):
            return
        parts = zip(scratch.direction.split(chunk.sizes), chunk.blocks, strict=True)
        batches = [
            part.view(len(b.entries), -1) for part, b in parts if len(b.shape) > 1 and len(part)
        ]
        bounds = [torch.linalg.vector_norm(steps, 1, dim=1, keepdim=True) for steps in batches]
        pulls = work.among(scratch.directions)
        scratch.direction.zero_()
        if trained := [i for i, state in enumerate(work.states) if "start" in state]:
            starts = [work.states[i]["start"] for i in trained]
            torch._foreach_copy_([pulls[i] for i in trained], starts)
        torch._foreach_sub_(pulls, work.weights)
        torch._foreach_mul_(pulls, shrinks)
        if batches:
            most = times * _MOST_DECAY * boost**2
            torch._foreach_mul_(bounds, [most / each.shape[1] for each in batches])
            for batch, low, high in zip(batches, torch._foreach_neg(bounds), bounds, strict=True):
                batch.clamp_(low, high)
        torch._foreach_add_(work.gradients, pulls)

    def _apply(self, works: list[Work], excess: Tensor, finite: Tensor) -> None:
        """The steps are divided by `excess`. `finite` is 1, or 0 to skip the step."""
        like, states = works[0].chunk.like, [state for work in works for state in work.states]
        steps = [step for work in works for step in work.gradients]
        weights, finite = [weight for work in works for weight in work.weights], finite.to(like)
        torch._foreach_div_(steps, excess.to(like))
        for group in self.param_groups:
            if group["weight_decay"] and is_fixed(group, "weight_decay"):
                entries = (entry for work in works for entry in work.entries)
                own = [i for i, entry in enumerate(entries) if entry.group is group]
                _add_plain_decay([steps[i] for i in own], [weights[i] for i in own], group, finite)
        # average += (step - average) / STEP_MEMORY, unless the step is skipped
        averages = [state["average"] for state in states]
        torch._foreach_mul_(averages, torch.rsub(finite, 1, alpha=1 / STEP_MEMORY))
        torch._foreach_add_(averages, steps, alpha=1 / STEP_MEMORY)
        if like.dtype == torch.bfloat16:
            _add_exactly(weights, steps, [state["remainder"] for state in states])
        else:
            torch._foreach_add_(weights, steps)
        if scalars := [i for i, state in enumerate(states) if "stride" in state]:
            own_weights, own_states = [weights[i] for i in scalars], [states[i] for i in scalars]
            _adapt_step_sizes(own_weights, own_states, self._run.typical, finite)
        for work in works:
            if work.rows is not None:
                table = work.entries[0].weight
                table.index_copy_(0, work.rows, work.weights[0])
                for key, rows in work.states[0].items():
                    if rows.dim() and key != "start":
                        self.state[table][key].index_copy_(0, work.rows, rows)

    def recover(self, blew_up: bool, not_finite: int, may_undo: bool) -> None:
        """After a step, from what the controller has found. `not_finite` counts losses in a row.

        `may_undo` is False once the run has ended, or with back_off=False.
        """
        if blew_up or (may_undo and not_finite):
            with torch.no_grad():
                recovery.recover(self, blew_up, not_finite)
        if not_finite or self._run.steps % _REPAIR_EVERY == 1:
            self._repair_statistics()

    @torch.no_grad()
    def _repair_statistics(self) -> None:
        """A batch with a NaN would leave it in batch norm for good, though its step is skipped."""
        names = ("running_mean", "running_var")
        if buffers := [b for name, b in self._model.named_buffers() if name.endswith(names)]:
            now = torch.cat([buffer.flatten().to(buffers[0].device) for buffer in buffers])
            last = self._run.statistics
            last = last if last is not None and last.shape == now.shape else torch.ones_like(now)
            self._run.statistics = now = now.where(now.isfinite(), last.to(now))
            parts = now.split([buffer.numel() for buffer in buffers])
            torch._foreach_copy_(buffers, list(map(Tensor.view_as, parts, buffers)))

    def forget(self) -> None:
        """For a new run of the same model."""
        self.state.clear()
        self._run, self._layout = Run(), None


def _shrink_of(group: dict[str, Any], boost: float, times: int) -> float:
    """The share of a weight that Pilot's own decay takes in a step."""
    shrink = 0.0 if is_fixed(group, "weight_decay") else group["lr"] * group["weight_decay"]
    boosted = shrink * boost if group.get("role") == "output" else shrink
    return max(shrink / boost, min(boosted, _MOST_SHRINK / times))


def _precise(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _laid_out(values: Tensor, like: Tensor) -> Tensor:
    """The stride of a dimension of size 1 is arbitrary, so the memory may be right already."""
    pairs = zip(values.shape, values.stride(), like.stride(), strict=True)
    if all(size == 1 or own == wanted for size, own, wanted in pairs):
        return values.as_strided(like.shape, like.stride())
    return like.new_empty_strided(like.shape, like.stride()).copy_(values)


def _copy_shared_gradients(works: list[Work]) -> None:
    """Autograd may give the terms of a sum one buffer, and each step needs memory of its own."""
    lists, end = [work.gradients for work in works], 0
    places = [(g.data_ptr(), i, j) for i, some in enumerate(lists) for j, g in enumerate(some)]
    for start, i, j in sorted(places):
        if 0 < start < end:
            lists[i][j] = lists[i][j].clone()
        else:
            end = start + lists[i][j].nbytes


def _alike(works: list[Work]) -> list[list[Work]]:
    """A list of tensors takes the fast path only if they have one device and type."""
    by_dtype: dict[Any, list[Work]] = {}
    for work in works:
        like = work.chunk.like
        by_dtype.setdefault((like.device, like.dtype, work.chunk.shards), []).append(work)
    return list(by_dtype.values())


def _total(parts: list[Tensor], by_dtype: list[list[Work]]) -> Tensor:
    """Of a part for each list of `_alike`, over all the ranks that hold its shards."""
    pairs = zip(parts, (some[0].chunk.shards for some in by_dtype), strict=True)
    first, *rest = (shards.total(part) if shards else part for part, shards in pairs)
    return sum((part.to(first.device) for part in rest), first)


def _whitened(work: Work, clip: Tensor, sketching: bool) -> Scratch:
    """Scratch memory that holds the gradients, and their directions."""
    chunk, scratch = work.chunk, work.chunk.cached or work.chunk.scratch()
    if len(work.places) < len(chunk.entries):
        scratch.gradient.zero_()
    torch._foreach_copy_(work.among(scratch.gradients), work.gradients)
    torch.mul(scratch.gradient, clip.to(chunk.like.device), out=scratch.precise)
    if sketching:
        scratch.precise.nan_to_num_(0.0, 0.0, 0.0)
    whitening.whiten(scratch.lefts, scratch.rights, chunk.shards, sketching)
    if scratch.precise is not scratch.direction:
        scratch.direction.copy_(scratch.precise)
    if scratch.lefts or scratch.rights:
        _zero_where_zero(scratch.direction, scratch.gradient)
    return scratch


def _zero_where_zero(direction: Tensor, gradient: Tensor) -> None:
    """Whitening mixes a matrix's entries, and must not move those whose gradient the loop masks.

    This is `direction *= gradient != 0`, in one operation and with no memory for the mask.
    """
    torch.ops.aten.hardshrink_backward(direction, gradient, 0, grad_input=direction)


def _refresh(works: list[Work]) -> None:
    blocks = ((block, work.chunk.shards) for work in works for block in work.chunk.blocks)
    whitening.refresh((side, s) for b, s in blocks for side in (b.left, b.right) if side)


def _adam(work: Work, directions: list[Tensor], skipped: Tensor) -> None:
    """Adds its steps at a rate of 1 to `work.gradients`."""
    lists = [work.gradients, directions, *map(work.of, ("exp_avg", "exp_avg_sq", "step"))]
    settings = [(*entry.group["betas"], entry.group["eps"]) for entry in work.entries]
    for setting in (distinct := set(settings)):
        alike = [each == setting for each in settings]
        own = lists if len(distinct) == 1 else [list(compress(some, alike)) for some in lists]
        options: Any = dict(zip(("beta1", "beta2", "eps"), map(float, setting), strict=True))
        options |= {"lr": 1.0, "weight_decay": 0.0, "amsgrad": False, "maximize": False}
        torch._fused_adamw_(
            own[0], own[1], own[2], own[3], [], own[4], found_inf=skipped, **options
        )


def _add_plain_decay(
    steps: list[Tensor], weights: list[Tensor], group: Any, finite: Tensor
) -> None:
    if steps:
        torch._foreach_add_(steps, weights, alpha=-float(group["lr"]) * group["weight_decay"])
        torch._foreach_mul_(steps, finite)


def _add_exactly(weights: list[Tensor], steps: list[Tensor], remainders: list[Tensor]) -> None:
    """Kahan's summation: what bfloat16 rounds away is added to the next step."""
    torch._foreach_add_(remainders, steps)
    torch._foreach_copy_(steps, weights)
    torch._foreach_add_(weights, remainders)
    torch._foreach_sub_(steps, weights)
    torch._foreach_add_(remainders, steps)


def _adapt_step_sizes(
    weights: list[Tensor], states: list[dict[str, Tensor]], typical: float, finite: Tensor
) -> None:
    """A scalar's steps lengthen while its gradient keeps its sign, and shorten in noise."""
    lists = [[s[key] for s in states] for key in ("stride", "first_size", "exp_avg", "exp_avg_sq")]
    step_size, first, mean, square, weight = (
        torch.cat([x.flatten() for x in some]) for some in (*lists, weights)
    )
    steadiness = (mean.abs_() / square.sqrt_()).nan_to_num_(_STEADY).clamp_(max=1)
    step_size.mul_(steadiness.sub_(_STEADY).mul_(_STEP_SIZE_PACE * finite).exp_())
    step_size.clamp_(first.clamp(max=typical), first.maximum(weight.abs_()).clamp_(min=typical))
    parts = step_size.split([each.numel() for each in weights])
    torch._foreach_copy_(lists[0], list(map(Tensor.view_as, parts, weights)))
