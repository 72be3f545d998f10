"""An optimizer with no settings: whitened AdamW, steered by a trained controller."""

import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lrpilot import checkpoint as checkpoints
from lrpilot.control.driver import EpisodeDriver
from lrpilot.errors import UserError
from lrpilot.optim.whitened_adamw import WhitenedAdamW
from lrpilot.scheduler import PilotLR
from lrpilot.watch.losses import mean_of
from lrpilot.watch.roles import embedding_tables, grouped, roles_by_name
from lrpilot.watch.traits import Traits

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ENDING = 0.02  # of the steps. GradScaler skips a few, so a loop may stop this much short


class Unsteered(WhitenedAdamW):
    """`Pilot` without its controller, for the environments, which bring their own."""

    lrpilot_traits = Traits(adaptive=True, follows_rate=True, sums_momentum=False)

    def __init__(
        self, model: nn.Module, groups: list[dict[str, Any]] | None = None, **to_roles: Any
    ) -> None:
        super().__init__(groups or _groups(model, **to_roles), model, embedding_tables(model))

    def follow(self, driver: EpisodeDriver) -> None:
        """After each step that the driver has counted."""
        latest = driver.history[-2:]  # a decision may follow a back-off at the same step
        if any((row["step"], row["reason"]) == (driver.step, "back-off") for row in latest):
            self.go_back()
        elif not (driver.alarm and driver.alarm.streak):
            open_ended = driver.rule.timetable.open_ended
            self.keep(math.inf if open_ended else max(0, driver.rule.total_steps - driver.step))


def _groups(model: nn.Module, **to_roles: Any) -> list[dict[str, Any]]:
    """Frozen weights are included, so that they learn once they are thawed."""
    if not isinstance(model, nn.Module):
        raise UserError(
            f"Pilot takes the model itself, not a {type(model).__name__}: "
            "Pilot(model, total_steps). For a Task, give optimizer=lrpilot.Pilot."
        )
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("The model has no weights that require a gradient. Unfreeze some.")
    roles = roles_by_name(model, frozen=True, **to_roles)
    return grouped((model.get_parameter(name), role) for name, role in roles.items())


class _Steering(PilotLR):
    """The integrations drive it as they do any PilotLR, so all that follows a loss is here."""

    optimizer: "Pilot"

    def _introduction(self) -> str:
        length = f"for {self.total_steps:,} steps" if self.total_steps else "until decay()"
        return f"Pilot trains {length}, and sets the rates, the momentum and the weight decay."

    def _advance(self, steps: int) -> None:
        was_finished = self.finished
        super()._advance(steps)
        self.optimizer.follow(self._driver)
        if self.finished and not was_finished:
            self.finish()

    def observe_validation(self, loss: Tensor | float) -> None:
        super().observe_validation(loss)
        self.optimizer.note_validation(float(mean_of(loss)))
        # Ranks could not agree here, since not all of them need to call this.
        if self.ending and not self._ranks.active and self.optimizer.best_step() is not None:
            self.optimizer.settle(on_best=True)

    @property
    def ending(self) -> bool:
        return self.last_epoch >= (1 - _ENDING) * (self.total_steps or math.inf)

    def finish(self) -> None:
        # Each rank's best is that of its own validation losses, and parts of two do not fit.
        step = self.optimizer.best_step() or 0
        (mean,) = self.mean_over_ranks([step])
        (dissent,) = self.mean_over_ranks([step != mean])
        self.optimizer.settle(on_best=step > 0 and not dissent)

    def mean_over_ranks(self, values: list[float]) -> list[float]:
        self._ranks.meet(self._asked_steps)
        row = torch.tensor([1.0, *values], dtype=torch.float64, device="cpu")
        count, *totals = self._ranks.total(row).tolist()
        return [total / count for total in totals]


class Pilot(Unsteered):
    """Trains a model with no rate, schedule or weight decay to choose. Call `step(loss=loss)`.

    After the last step the model holds the weights that are worth keeping.

    Args:
        model: with its weights where they will stay, or sharded as they will be.
        total_steps: optimizer steps in the whole run. With None, end by `decay` or `finish`.
        steps_per_epoch: optimizer steps in one pass over the data. With it, the weight decay
            answers how often the data is repeated.
        checkpoint, max_lr, process_group, back_off, verbose: as `PilotLR` takes them.
        example, roles: as `param_groups` takes them.
    """

    def __init__(
        self,
        model: nn.Module,
        total_steps: int | None,
        steps_per_epoch: float | None = None,
        *,
        checkpoint: str | os.PathLike | None = None,
        max_lr: float | None = None,
        process_group: Any = None,
        back_off: bool = True,
        verbose: bool = False,
        example: Any = None,
        roles: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(model, example=example, roles=roles)
        path = checkpoints.SHIPPED_PILOT if checkpoint is None else checkpoint
        self.scheduler = _Steering(
            self,
            total_steps,
            steps_per_epoch=steps_per_epoch,
            checkpoint=path,
            max_lr=max_lr,
            back_off=back_off,
            process_group=process_group,
            weight_decay=True,
            verbose=verbose,
        )
        self.scheduler._controller = str(checkpoint or "the shipped one")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        try:
            super().add_param_group(param_group)
        except ValueError as error:
            if "more than one parameter group" not in str(error):
                raise
            raise UserError(
                "Pilot already holds all the model's weights, frozen ones too. To thaw some, call "
                "requires_grad_(True) on them, and leave add_param_group out."
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        steering = (self.scheduler.state_dict(), self.scheduler._ranks.given)
        return super().__getstate__() | {"steering": (*steering, self.scheduler._asked_steps)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` comes here too, with the groups and the state alone."""
        super().__setstate__(state)
        if (steering := self.__dict__.pop("steering", None)) is not None:
            saved, group, length = steering  # which holds its controller, so no file is needed
            self.scheduler = _Steering(
                self,
                length,
                checkpoint=checkpoints.SHIPPED_PILOT,
                process_group=group,
                weight_decay=True,
                verbose=False,
            )
            self.scheduler.load_state_dict(saved)

    def __repr__(self) -> str:
        return f"Pilot(\n  {self.scheduler._status()})"

    @torch.compiler.disable
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, loss: Tensor | float | None = None
    ) -> Any:
        """`loss` is the batch's. A closure's counts, unless one has been given or observed."""
        if closure is not None and not callable(closure):
            closure, loss = None, closure
        result = self._step(closure)
        unheard = loss is None and not self.scheduler._losses.observed
        self.scheduler.step(result if unheard and isinstance(result, Tensor | float) else loss)
        return result

    def observe(self, loss: Tensor | float) -> None:
        """Hand over a loss where `step` is called for you. Those of one step are averaged."""
        self.scheduler.observe(loss)

    def observe_validation(self, loss: Tensor | float) -> None:
        """Of the weights that the model holds now. The run ends on them if none do better."""
        self.scheduler.observe_validation(loss)

    def finish(self) -> None:
        """For a run that stops early: put the weights worth keeping into the model."""
        self.scheduler.finish()

    def replan(self, total_steps: int | None) -> None:
        """Plan the rest of the run for a new length, which counts the steps so far."""
        self.scheduler.replan(total_steps)

    def decay(self, steps: int | None = None) -> int:
        """Bring the rate down to zero from here. Returns how many steps are left to train."""
        return self.scheduler.decay(steps)

    @property
    def finished(self) -> bool:
        return self.scheduler.finished

    @property
    def history(self) -> list[dict[str, Any]]:
        """A row for each event, for `pandas.DataFrame(optimizer.history)`."""
        return self.scheduler.history

    def plot(self, path: str | os.PathLike | None = None) -> "Figure":
        return self.scheduler.plot(path)

    def _agreed(self, uses: dict[str, float]) -> dict[str, float]:
        return dict(zip(uses, self.scheduler.mean_over_ranks(list(uses.values())), strict=True))

    def _shared_state(self) -> dict[str, Any]:
        return super()._shared_state() | {"steering": self.scheduler.state_dict()}

    def _load_shared(self, shared: dict[str, Any]) -> None:
        super()._load_shared(shared)
        self.scheduler.load_state_dict(shared["steering"])
