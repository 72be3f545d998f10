"""An optimizer with no settings: whitened AdamW, steered by a trained controller."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lrpilot import checkpoint as checkpoints
from lrpilot.control.controls import ROLES
from lrpilot.control.driver import EpisodeDriver
from lrpilot.errors import UserError
from lrpilot.fields import NOT_NEGATIVE
from lrpilot.optim import format_1, moments, stored
from lrpilot.optim.best import BestWeights
from lrpilot.optim.shards import is_sharded
from lrpilot.optim.whitened_adamw import DEFAULTS, WhitenedAdamW
from lrpilot.scheduler import PilotLR
from lrpilot.watch import misuse
from lrpilot.watch.ending import Ending
from lrpilot.watch.losses import mean_of
from lrpilot.watch.roles import embedding_tables, matched, roles_by_name
from lrpilot.watch.traits import Traits

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PATIENCE = 12  # losses in a row that are not finite, before our own steps are suspected
_REPAIR_EVERY = 10  # steps


class Unsteered(WhitenedAdamW):
    """`Pilot` without its controller, for the environments, which bring their own."""

    lrpilot_traits = Traits(adaptive=True, follows_rate=True, sums_momentum=False)

    def __init__(
        self, model: nn.Module, groups: list[dict[str, Any]] | None = None, **to_roles: Any
    ) -> None:
        groups = groups or _groups(model, _roles(model, apart=True, **to_roles))
        super().__init__(groups, model, embedding_tables(model))

    def follow(self, driver: EpisodeDriver, not_finite_before: int) -> None:
        """After each step that the driver has counted."""
        latest = driver.history[-2:]  # a decision may follow a back-off at the same step
        streak = driver.alarm.not_finite if driver.alarm else 0
        if any((row["step"], row["reason"]) == (driver.step, "back-off") for row in latest):
            self.go_back()
        elif streak and streak % _PATIENCE == 0 and not driver.finished:
            self.try_going_back()
        if driver.not_finite > not_finite_before or driver.step % _REPAIR_EVERY == 1:
            self.repair_statistics()


def _roles(model: nn.Module, **to_roles: Any) -> dict[str, str]:
    """Frozen weights are included, so that they learn once they are thawed."""
    if not isinstance(model, nn.Module):
        several = isinstance(model, list | tuple) and any(isinstance(m, nn.Module) for m in model)
        cure = "Wrap several modules in nn.ModuleList." if several else "For a Task, give optimizer=lrpilot.Pilot."
        raise UserError(
            f"Pilot takes the model itself, not a {type(model).__name__}: "
            f"Pilot(model, total_steps). {cure}"
        )
    if not any(weight.requires_grad for weight in model.parameters()):
        raise UserError("The model has no weights that require a gradient. Unfreeze some.")
    return roles_by_name(model, frozen=True, **to_roles)


def _groups(
    model: nn.Module,
    roles: dict[str, str],
    lr_scale: Mapping[str, float] | None = None,
    weight_decay: float | None = None,
) -> list[dict[str, Any]]:
    """One for each role and factor on the rate."""
    scales = matched(model, "lr_scale", lr_scale or {}, '{"backbone.*": 0.1}')
    for pattern, scale in (lr_scale or {}).items():
        misuse.check(f"lr_scale[{pattern!r}]", "None" if scale is None else scale, NOT_NEGATIVE)
    misuse.check("weight_decay", weight_decay, NOT_NEGATIVE)
    parts: dict[tuple[str, float], list[Tensor]] = {}
    for name, role in roles.items():
        weight = model.get_parameter(name)
        parts.setdefault((role, float(scales.get(id(weight), 1))), []).append(weight)
    fixed = {} if weight_decay is None else {"weight_decay": weight_decay, "fixed": "weight_decay"}
    return [
        {"params": weights, "role": role, "lr": DEFAULTS["lr"] * scale} | fixed
        for (role, scale), weights in parts.items()
    ]


class _Steering(PilotLR):
    """The integrations drive it as they do any PilotLR, so all that follows a loss is here."""

    optimizer: "Pilot"

    def _introduction(self) -> str:
        length = f"for {self.total_steps:,} steps" if self.total_steps else "until decay()"
        return f"Pilot trains {length}, and sets the rates, the momentum and the weight decay."

    def _advance(self, steps: int) -> None:
        was_finished, not_finite = self.finished, self._driver.not_finite
        super()._advance(steps)
        self.optimizer.follow(self._driver, not_finite)
        self.optimizer.ending.after_step(self.last_epoch, self.finished and not was_finished)

    def observe_validation(self, loss: Tensor | float, maximize: bool = False) -> None:
        super().observe_validation(loss, maximize)
        value = float(mean_of(loss))
        self.optimizer.ending.validate(self.last_epoch, -value if maximize else value)

    def mean_over_ranks(self, values: list[float]) -> list[float]:
        self._ranks.meet(self._asked_steps)
        row = torch.tensor([1.0, *values], dtype=torch.float64, device="cpu")
        count, *totals = self._ranks.total(row).tolist()
        return [total / count for total in totals]


class Pilot(Unsteered):
    """Trains a model with no rate, schedule or weight decay to choose. Call `step(loss=loss)`.

    Args:
        model: with its weights where they will stay, or sharded as they will be.
        total_steps: optimizer steps in the whole run. With None, end by `decay`.
        steps_per_epoch: optimizer steps in one pass over the data. With it, Pilot can tell
            overfitting, and answers it with weight decay.
        weight_decay: a number is AdamW's, for all weights. None leaves it to Pilot.
        lr_scale: factors on the rate by name, as in `{"backbone.*": 0.1}`, matched as `roles` is.
        keep_best: end on the weights that validated best, and not on the last.
        checkpoint, max_lr, process_group, back_off, verbose: as `PilotLR` takes them.
        example, roles: as `param_groups` takes them.
    """

    def __init__(
        self,
        model: nn.Module,
        total_steps: int | None,
        steps_per_epoch: float | None = None,
        *,
        weight_decay: float | None = None,
        lr_scale: Mapping[str, float] | None = None,
        keep_best: bool = False,
        checkpoint: str | os.PathLike | None = None,
        max_lr: float | None = None,
        process_group: Any = None,
        back_off: bool = True,
        verbose: bool = False,
        example: Any = None,
        roles: Mapping[str, str] | None = None,
    ) -> None:
        found = _roles(model, apart=True, example=example, roles=roles)
        super().__init__(model, _groups(model, found, lr_scale, weight_decay))
        self._format_1_groups = [
            [name for name in whole if whole[name] == role]
            for whole in [_roles(model, example=example, roles=roles)]
            for role in ROLES
            if role in whole.values()
        ]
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
        self.scheduler._writer.unit = DEFAULTS["lr"]
        self.scheduler._write_controls()
        self.ending = Ending(model, self.scheduler._ranks, BestWeights() if keep_best else None)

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
        own = {"ending": self.ending, "_format_1_groups": self._format_1_groups}
        return super().__getstate__() | own | {"steering": (*steering, self.scheduler._asked_steps)}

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
            self.ending.ranks = self.scheduler._ranks

    def __repr__(self) -> str:
        lines = "".join(f"  {line}\n" for line in self._changes())
        return f"Pilot(\n  {self.scheduler._status()}{lines})"

    def _changes(self) -> list[str]:
        """What it has done to the weights, besides its steps."""
        driver = self.scheduler._driver
        steps = [str(row["step"]) for row in driver.history if row["reason"] == "back-off"]
        lines = [f"undid its recent steps after a blow-up, at step {', '.join(steps)}"] * bool(steps)
        if driver.not_finite:
            lines.append(f"skipped batches whose loss was not finite: {driver.not_finite}")
        return lines + self.ending.summary()

    @torch.compiler.disable
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, loss: Tensor | float | None = None
    ) -> Any:
        """`loss` is the batch's. A closure's counts, unless one has been given or observed."""
        if closure is not None and not callable(closure):
            closure, loss = None, closure
        self.scheduler._writer.heed_changes()
        if self.scheduler._writer.overwritten():
            raise UserError(misuse.OTHER_WRITER)
        result = self._step(closure)
        unheard = loss is None and not self.scheduler._losses.observed
        self.scheduler.step(result if unheard and isinstance(result, Tensor | float) else loss)
        return result

    def observe(self, loss: Tensor | float) -> None:
        """Hand over a loss where `step` is called for you. Those of one step are averaged."""
        self.scheduler.observe(loss)

    def observe_validation(self, loss: Tensor | float, maximize: bool = False) -> None:
        """Of the weights that the model holds now. `maximize` is for a measure such as accuracy."""
        self.scheduler.observe_validation(loss, maximize)

    def finish(self) -> None:
        """With `keep_best`, for a run that stops early: put the best weights into the model."""
        self.scheduler._ranks.meet(self.scheduler._asked_steps)
        self.ending.finish(self.scheduler.last_epoch)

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

    def state_dict(self) -> dict[str, Any]:
        state, names, entries = super().state_dict(), self._names(), self._entries()
        state["state"], apart = stored.taken_apart(state["state"])
        ending = self.ending.state()
        sharded = any(is_sharded(entry.weight) for entry in entries)
        if sharded and ending["best"]:
            best = ending["best"]["weights"]
            for i, own in state["state"].items():
                if own and is_sharded(weight := entries[i].weight):
                    own["best"] = best.get(names.get(id(weight)), weight.detach())
            ending["best"]["weights"] = {k: v for k, v in best.items() if not is_sharded(v)}
        shared = ending | {
            "run": self._run and dataclasses.asdict(self._run),
            "apart": apart,
            "groups": [[names.get(id(w)) for w in group["params"]] for group in self.param_groups],
            "fixed": [group.get("fixed", "") for group in self.param_groups],
            "steering": self.scheduler.state_dict(),
        }
        for group in state["param_groups"]:
            group.pop("fixed", None)
        # A load with full_state_dict=True wants all of an optimizer's tensors on one device.
        beside = sharded or not self.scheduler.last_epoch
        device = entries[0].weight.device if beside else "cpu"
        state["param_groups"][0]["pilot"] = stored.packed(shared, device)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        first, *others = state_dict["param_groups"]
        if "pilot" not in first:
            raise UserError(
                "This is not the state of a Pilot. To go on from another optimizer's run, load the "
                "model alone."
            )
        groups = [{key: first[key] for key in first if key != "pilot"}, *others]
        stepped = any(state and state["step"] > 0 for state in state_dict["state"].values())
        shared = stored.unpacked(first["pilot"], stepped)
        keys = [key for group in groups for key in group["params"]]
        if any(isinstance(key, int) for key in keys):
            self._regroup(shared.get("groups", self._format_1_groups), groups)
        super().load_state_dict(state_dict | {"state": {}, "param_groups": groups})
        entries, names = self._entries(), self._names()
        states = {i: state_dict["state"][key] for i, key in enumerate(keys) if state_dict["state"].get(key)}
        by_position = [names.get(id(entry.weight), "") for entry in entries]
        if "format" not in shared:
            shared, states = format_1.upgraded(shared, states, by_position, self._model)
        trained = bool(shared["run"] and shared["run"]["trained"])
        for i, saved in states.items():
            saved, (_, group, weight) = saved | shared["apart"].get(i, {}), entries[i]
            if not (trained and moments.is_matrix(group, weight)):
                saved.pop("start", None)
            self.state[weight] = stored.own_state_from(saved, weight)
        for group, fixed in zip(self.param_groups, shared.get("fixed", ()), strict=False):
            group["fixed"] = fixed
        self._run = shared["run"] and stored.run_from(shared["run"], [e.weight for e in entries])
        if self._run and self._run.uses:
            self._counter.stop()
        shards = {by_position[i]: states[i].get("best") for i in states if is_sharded(entries[i].weight)}
        self.ending.load(shared, shards)
        self.scheduler.load_state_dict(shared["steering"])

    def _regroup(self, saved: list[list[str | None]], groups: list[dict[str, Any]]) -> None:
        """Take on a stored run's groups, which depend on its options and on what was frozen."""
        held = {id(entry.weight) for entry in self._entries()}
        weights = {name: w for name, w in self._model.named_parameters() if id(w) in held}
        names = [name for some in saved for name in some]
        if len(names) == len(held) and set(names) == set(weights) and len(saved) == len(groups):
            self.param_groups[:] = [{"params": [weights[name] for name in some]} for some in saved]
