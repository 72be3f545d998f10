"""Set-ups that cannot work, and runs that go wrong. Each message has its cause and its cure."""

import itertools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lrpilot.errors import UserError
from lrpilot.fields import COUNT
from lrpilot.optim.step import WhitenedAdamW
from lrpilot.watch.nesting import algorithm_of, innermost
from lrpilot.watch.traits import Traits, traits_of

_EVERY_STEP = (
    "Call scheduler.step(loss) after every optimizer.step(), and count total_steps in optimizer "
    'steps. In Lightning use lrpilot.integrations.lightning.PilotCallback, or "interval": "step".'
)
NEVER_CALLED = f"PilotLR.step() has not been called yet, so the rate is not moving. {_EVERY_STEP}"
MISSED_STEPS = "PilotLR.step() should follow every optimizer step, not every epoch."
NO_STEPS = (
    "lrpilot has seen no optimizer.step(), so the rate is not moving. Build it on the optimizer "
    "that takes the steps, and check that GradScaler is not skipping them all."
)
NO_LOSS = (
    "lrpilot has not been given the loss, and chooses worse without it. Call its step(loss=loss), "
    "or observe(loss) where a framework calls step()."
)
EPOCH = (
    "step() was given an epoch or a step number. lrpilot counts steps itself, and takes the "
    "batch's loss, as a tensor or a float: call step(loss=loss)."
)
SEQUENTIAL = (
    "PilotLR cannot run inside SequentialLR, or have its last_epoch set. It has its own warm-up "
    "and decay, so use it alone. To resume, call load_state_dict."
)
OTHER_WRITER = (
    "Something besides lrpilot sets the optimizer's rate. Hugging Face's Trainer does so by "
    "itself: use PilotTrainer, from lrpilot.integrations.transformers, in its place. Elsewhere it "
    "is another scheduler, ChainedScheduler, or a line in the loop, which can go, since lrpilot "
    "has its own warm-up and decay. To cap the rate, pass max_lr. To slow some weights down, give "
    "Pilot lr_scale={'backbone.*': 0.1}, or set the groups' rates before you build PilotLR, which "
    "keeps their ratios."
)
RATE_IN_GRAPH = (
    "A CUDA graph would keep this step's rate for ever. Build the optimizer with "
    'lr=torch.tensor(1e-3, device="cuda"), which PilotLR updates in place.'
)
PAST_THE_END = (
    "lrpilot is past total_steps={}; the last rate holds. Call replan(total_steps) to train on."
)
RESUMED_PAST_THE_END = (
    "lrpilot was given total_steps={}, but is resumed at step {}, so it keeps the saved {}. "
    "Give the whole run's length."
)
UPPER_BOUND = (
    "lrpilot's level sits at its upper bound: the steps still look too small. If the targets are "
    "large, standardise them. If only a few weights learn, pass max_lr."
)
LOWER_BOUND = (
    "lrpilot's level sits at its lower bound: the steps still look too large. Check the loss and "
    "the gradients for inf and NaN."
)
STILL = (
    "lrpilot sees weights that do not move, so it cannot judge the rate and may raise it too far. "
    "If only a few rows of a table learn, make those a parameter of their own, or pass max_lr. "
    "Keep the weights in float32."
)
RESCALE = " This run does not adapt to the loss's unit: scale the loss to be of order 1."
WAITING = (
    "lrpilot is waiting for a gradient, and the weights do not move. Unless the loss is meant to "
    "be off, check that backward() comes before optimizer.step() and zero_grad() does not, and "
    "that the optimizer holds this model's weights."
)
BACKS_OFF = (
    "lrpilot has backed off repeatedly, because its steps keep blowing the loss up. Standardise "
    "the inputs and targets, clip the gradients or pass max_lr."
)
STOPPED = (
    "lrpilot has all but stopped this run, which overfits: the training loss falls, and the "
    "validation does not improve. Stop early or add data. If higher is better for what you "
    "validate, pass maximize=True. To train on regardless, pass back_off=False."
)
STORED_OPTIONS = (
    "lrpilot goes on with the saved run's weight_decay and lr_scale, and not with those given now. "
    "To change them, load the model alone and start a new run."
)
_IDLE_CALLS = 100
_LONGEST_GAP = 5  # optimizer steps for one call, as a GAN's critic may take
_TELLING_VALUES = 5


def check(name: str, value: Any, kind: tuple[Callable[[Any], bool], str]) -> None:
    """An optional argument."""
    if value is not None and not (isinstance(value, numbers.Real | Tensor) and kind[0](value)):
        by_name = name == "max_lr" and isinstance(value, Mapping)
        cure = " For a factor on some weights' rate, give Pilot lr_scale=." * by_name
        raise UserError(f"{name} is {value!r}; it must be {kind[1]}.{cure}")


def checked_length(total_steps: Any, taken: int = 0) -> int | None:
    if isinstance(total_steps, float) and total_steps % 1 == 0:
        total_steps = int(total_steps)
    if COUNT[0](total_steps) and total_steps <= taken:
        raise UserError(
            f"total_steps is {total_steps}, but {taken} steps have been taken. Give the length of "
            "the whole run."
        )
    if total_steps is None or COUNT[0](total_steps):
        return None if total_steps is None else int(total_steps)
    unknown = (
        " Lightning gives this when it cannot tell the run's length: set Trainer(max_steps=...)."
        if total_steps in (-1, math.inf)
        else ""
    )
    raise UserError(
        f"total_steps is {total_steps!r}; it must be {COUNT[1]}, or None for a run whose length "
        f"is unknown.{unknown}"
    )


def checked_traits(optimizer: Optimizer) -> Traits:
    inner = innermost(optimizer)
    if not hasattr(inner, "_optimizer_step_pre_hooks") or not hasattr(type(inner).step, "hooked"):
        raise UserError(
            f"PilotLR cannot watch the steps of a {type(optimizer).__name__}. Pass a torch.optim."
            "Optimizer whose __init__ has run. If there are several, give each its own PilotLR."
        )
    name, groups = type(algorithm_of(inner)).__name__, inner.param_groups
    if isinstance(inner, WhitenedAdamW):
        raise UserError("Pilot steers itself. Leave PilotLR out, or use it with AdamW.")
    if not any(group["params"] for group in groups):
        raise UserError(
            f"{name} holds no weights for PilotLR to watch, as under DeepSpeed's ZeRO stage 3. "
            "Shard the model with FSDP2 instead."
        )
    if any(group.get("lr") is None or group.get("relative_step") for group in groups):
        raise UserError(
            f"{name} has no rate for PilotLR to set. Build it with lr=1e-3, and for Adafactor "
            "with relative_step=False and warmup_init=False."
        )
    searches = any("line_search_fn" in group for group in groups)
    if searches or not (traits := traits_of(optimizer)).follows_rate:
        raise UserError(
            f"{name} finds its own step size, so PilotLR cannot steer it. Run it without PilotLR, "
            "or use an optimizer such as AdamW or SGD."
        )
    return traits


class LoopCheck:
    """Mistakes that show only in how `step` is called."""

    def __init__(self) -> None:
        self.first_values: list[float] = []
        self.has_losses = False
        self.calls = self.idle_calls = self.long_gaps = 0

    def idles(self, steps: int) -> bool:
        """Whether many calls in a row have now followed no step."""
        self.idle_calls = 0 if steps else self.idle_calls + 1
        return self.idle_calls == _IDLE_CALLS

    def loss(self, value: Any) -> None:
        """Epochs are whole numbers, or as in `epoch + i / batches` rise by equal amounts."""
        if self.has_losses:
            return
        if isinstance(value, numbers.Integral):
            raise UserError(EPOCH)
        if not isinstance(value, float):
            self.has_losses = True
            return
        self.first_values.append(value)
        if len(self.first_values) == _TELLING_VALUES:
            rises = [b - a for a, b in itertools.pairwise(self.first_values)]
            if min(rises) > 0 and math.isclose(min(rises), max(rises), rel_tol=1e-6):
                self.first_values = []
                raise UserError(EPOCH)
            self.has_losses = True

    def gap(self, steps: int, total_steps: int, finished: bool) -> None:
        """A few steps for one call cost little. One long gap, later on, is caught up with."""
        most = 1 if finished else min(_LONGEST_GAP, max(1, total_steps // 100))
        self.calls, self.long_gaps = self.calls + 1, self.long_gaps + 1 if steps > most else 0
        if self.long_gaps > 1 or (self.calls == 1 and steps > 2 * _LONGEST_GAP):
            raise UserError(
                f"The optimizer took {steps} steps for one call of PilotLR.step(), as if that were "
                f"called once an epoch. {_EVERY_STEP}"
            )
