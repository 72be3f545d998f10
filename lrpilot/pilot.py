"""An optimizer with no settings: whitened AdamW, steered by a trained controller."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lrpilot.control.controls import ROLES
from lrpilot.control.schedule import Controls
from lrpilot.errors import UserError
from lrpilot.fields import NOT_NEGATIVE
from lrpilot.optim import budget, stored
from lrpilot.optim.step import WhitenedAdamW, heed_changes, is_fixed, settings_of
from lrpilot.steering import Steering
from lrpilot.watch import history, misuse
from lrpilot.watch.describe import describe
from lrpilot.watch.ending import BestWeights
from lrpilot.watch.probe import SampledWeights, any_gradient, distances_from_start, find_constraints
from lrpilot.watch.roles import embedding_tables, idle_networks, matched, roles_by_name
from lrpilot.watch.signals import ClippingMeter


def _never_compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """Under `torch.compiler.disable` alone, PyTorch 2.9 loses `self` in `torch.compile(step)`."""
    disabled = torch.compiler.disable(method)
    return functools.wraps(method)(lambda *args, **kwargs: disabled(*args, **kwargs))


class Pilot(Steering, WhitenedAdamW):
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
        super().__init__(
            _groups(model, found, lr_scale, weight_decay), model, embedding_tables(model)
        )
        plan = (total_steps, steps_per_epoch, checkpoint, max_lr, back_off, process_group)
        self._start_steering(self, describe(self), *plan)
        if self._controller.schedule.kind == "direct":
            raise UserError(
                f"{checkpoint} observes validation data, which Pilot does not have. Train another "
                "with --trainee-optimizer pilot."
            )
        self._sampled = SampledWeights.choose(self.param_groups)
        self._clipping = ClippingMeter(self)
        self._best = BestWeights(model, self._ranks) if keep_best else None
        self._verbose, self._overruled = verbose, weight_decay is not None or bool(lr_scale)
        self.ends_itself = True  # else `keep_best` waits for `finish`, as the integrations need
        self._written: list[tuple[Any, ...]] = []
        # In the first stored format, a frozen network beside the model counted for depth.
        whole = _roles(model, example=example, roles=roles) if idle_networks(model) else found
        self._format_1_groups = list(
            filter(None, ([n for n in whole if whole[n] == r] for r in ROLES))
        )
        self._first_decision()

    @_never_compiled
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, loss: Tensor | float | None = None
    ) -> Any:
        """`loss` is the batch's. Without it or `observe`, the closure's result is used."""
        if closure is not None and not callable(closure):  # step(loss), by position
            closure, loss = None, closure
        with torch.enable_grad():
            result = None if closure is None else closure()
        if not (self.state or any(group["lr"] for group in self.param_groups)):
            self.prepare()  # torch.distributed.checkpoint makes the state by a step at a rate of 0
            return result
        if loss is None and not self._signals.observed and isinstance(result, Tensor | float):
            loss = result
        if loss is not None:
            self.observe(loss)
        if any(group["lr"] != rate for group, rate in self._rates):
            raise UserError(misuse.OTHER_WRITER)
        heed_changes(self.param_groups, self._written)
        if not self._run.steps:
            self._before_first_step()
        self._note_fixed_settings()

        # A decision reads a sample of the weights before and after the step, and of the gradient.
        controller = self._controller
        if deciding := controller.decides_after(1):
            find_constraints(self)
            self._sampled = self._sampled.follow(self.param_groups)
            probe, first = self._sampled.probe, controller.schedule.decision == 1
            before, gradient = probe.weights(self.state), probe.gradients()
            has_gradient = not first or any_gradient(self.param_groups)

        clipped, was_finished = self._clipping.take(), controller.finished
        measured = self.descend(controller.limits().drop)
        blew_up = self._update(measured, clipped, self._clipping.accumulation)

        if deciding:
            reading = self._sampled.reading([before, probe.weights(self.state), gradient])
            reading.has_gradient, reading.distances = has_gradient, distances_from_start(self)
            known = controller.schedule.traits
            if (traits := self.updated_traits(known)) != known:
                controller.set_traits(traits)
            self._decide(reading)
        self.recover(blew_up, controller.not_finite_in_a_row, controller.may_go_back)
        if self._best:
            ends = self.ends_itself and controller.finished and not was_finished
            self._best.after_step(controller.step, ends)
        self._write_controls()
        return result

    def _write_controls(self) -> None:
        heed_changes(self.param_groups, self._written)
        self.set_controls(self._controller.controls(), self._controller.schedule.max_lr)
        self._note_written()

    def _note_written(self) -> None:
        self._written = settings_of(self.param_groups)
        self._rates = [(group, group["lr"]) for group in self.param_groups]

    def _before_first_step(self) -> None:
        """The first weights may have changed since the set-up: by a file, or by DDP's rank 0."""
        if not any(w.grad is not None for group in self.param_groups for w in group["params"]):
            return
        self._controller.set_traits(describe(self))
        # Ranks that share weights must whiten alike, though their batches differ in size.
        uses = self._counter.uses()
        self._ranks.meet(self._asked_steps)
        row = torch.tensor([1.0, *uses.values()], dtype=torch.float64, device="cpu")
        count, *totals = self._ranks.total(row).tolist()
        self._run.uses = {name: total / count for name, total in zip(uses, totals, strict=True)}
        if self._verbose:
            length = history.length_of(self._controller)
            self._say(
                f"Pilot trains {length}, and sets the rates, the momentum and the weight decay."
            )

    def observe_validation(self, loss: Tensor | float, maximize: bool = False) -> None:
        """Of the weights that the model holds now. `maximize` is for a measure such as accuracy."""
        super().observe_validation(loss, maximize)
        if self._best:
            self._best.validate(self._controller.step, self._signals.validations[-1])

    def finish(self) -> None:
        """With `keep_best`, for a run that stops early: put the best weights into the model."""
        if self._best:
            self._ranks.meet(self._asked_steps)
            self._best.finish(self._controller.step)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """For weights outside the model. A weight decay or momentum that is given stays."""
        given = {"weight_decay": "weight_decay", "betas": "momentum"}
        fixed = " ".join(name for key, name in given.items() if key in param_group)
        rate_given, built = "lr" in param_group, hasattr(self, "_written")
        try:
            super().add_param_group(param_group)
        except ValueError as error:
            if "more than one parameter group" not in str(error):
                raise
            raise UserError(
                "Pilot already holds all the model's weights, frozen ones too. To thaw some, call "
                "requires_grad_(True) on them, and leave add_param_group out."
            ) from error
        if rate_given:
            self.param_groups.pop()
            raise UserError(
                'Pilot sets the rate of an added group too, so leave "lr" out. For a factor on '
                'that rate, give the group a "scale".'
            )
        if built:
            self.param_groups[-1].setdefault("fixed", fixed)
            self._write_controls()

    def _named_rates(self, controls: Controls, max_lr: float) -> dict[str, float]:
        groups = self.param_groups
        rates = [controls.rate_of(g.get("role"), g.get("scale", 1.0), max_lr) for g in groups]
        return history.fastest(groups, rates)

    def __repr__(self) -> str:
        """With all that it has done to the weights besides its steps."""
        controller, lines = self._controller, self._status()
        if steps := [str(e["step"]) for e in controller.history if e["reason"] == "back-off"]:
            lines.append(f"undid its recent steps after a blow-up, at step {', '.join(steps)}")
        if controller.not_finite:
            lines.append(f"batches whose loss was not finite: {controller.not_finite}")
        lines += [self._best.summary()] if self._best else []
        return "Pilot(\n" + "".join(f"  {line}\n" for line in lines) + ")"

    def _own_state(self) -> dict[str, Any]:
        return {"sampled": self._sampled.state()}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        self._sampled = SampledWeights.from_state(self.param_groups, state["sampled"])
        self._controller.set_traits(self._controller.schedule.traits._replace(is_pilot=True))

    def state_dict(self) -> dict[str, Any]:
        heed_changes(self.param_groups, self._written)
        more = {"steering": self.steering_state(), "best": self._best and self._best.state()}
        return stored.save(self, more, self._best.weights if self._best else None)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The run keeps its options, but for a new `total_steps`, `max_lr` or `keep_best=True`."""
        given = self._options()
        more = stored.load(self, state_dict, self._format_1_groups)
        if self._run.uses:
            self._counter.stop()
        if more["best"]:
            self._best = BestWeights(self._model, self._ranks)
            self._best.load(more["best"], more["best_weights"])
        self.load_steering(more["steering"])
        if self._overruled and self._options() != given:
            self._warn(misuse.STORED_OPTIONS)

    def _options(self) -> list[tuple[float, float | None]]:
        """Each group's factor on the rate, and the weight decay that it was given."""
        return [
            (g.get("scale", 1.0), g["weight_decay"] if is_fixed(g, "weight_decay") else None)
            for g in self.param_groups
        ]

    def __getstate__(self) -> dict[str, Any]:
        """Without the hooks and the wrappers that have been put on it."""
        heed_changes(self.param_groups, self._written)
        own = vars(self).keys() - {"step", "_counter", "_written", "_rates", "_layout"}
        return {key: vars(self)[key] for key in own if not key.startswith("_optimizer_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` comes here too, with the groups and the state alone."""
        super().__setstate__(state)
        if "_model" in state:
            self._counter = budget.UseCounter(self._model)
            self._note_written()
            if self._run.uses:
                self._counter.stop()


def unsteered(model: nn.Module, **to_roles: Any) -> WhitenedAdamW:
    """`Pilot` without its controller, for the environments, which bring their own."""
    groups = _groups(model, _roles(model, apart=True, **to_roles))
    return WhitenedAdamW(groups, model, embedding_tables(model))


def _roles(model: nn.Module, **to_roles: Any) -> dict[str, str]:
    """Frozen weights are included, so that they learn once they are thawed."""
    if not isinstance(model, nn.Module):
        several = isinstance(model, list | tuple) and any(isinstance(m, nn.Module) for m in model)
        cure = (
            "Wrap several modules in nn.ModuleList."
            if several
            else "For a Task, give optimizer=lrpilot.Pilot."
        )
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
    lr_scale = {} if lr_scale is None else lr_scale
    scales = matched(model, "lr_scale", lr_scale, '{"backbone.*": 0.1}')
    for pattern, scale in lr_scale.items():
        misuse.check(f"lr_scale[{pattern!r}]", "None" if scale is None else scale, NOT_NEGATIVE)
    misuse.check("weight_decay", weight_decay, NOT_NEGATIVE)
    parts: dict[tuple[str, float], list[Tensor]] = {}
    for name, role in roles.items():
        weight = model.get_parameter(name)
        parts.setdefault((role, float(scales.get(id(weight), 1))), []).append(weight)
    if not any(scale for _, scale in parts):
        raise UserError("lr_scale is 0 for every weight, so nothing would learn. Raise some.")
    fixed = {} if weight_decay is None else {"weight_decay": weight_decay, "fixed": "weight_decay"}
    return [
        {"params": weights, "role": role, "scale": scale} | fixed
        for (role, scale), weights in parts.items()
    ]
