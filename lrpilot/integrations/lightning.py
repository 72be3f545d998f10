"""Pilot and PilotLR in Lightning: `Trainer(callbacks=[PilotCallback()])`."""

import importlib
import importlib.util
import math
import re
import warnings
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from lrpilot.errors import UserError
from lrpilot.integrations.common import (
    Scheduler,
    end,
    hold_ending,
    new_scheduler,
    scheduler_of,
    tell_passes,
    undo_stop,
)
from lrpilot.integrations.lightning_plan import HeldStop, Pace, is_out_of_time, steps_from
from lrpilot.watch.nesting import innermost

# Lightning comes under two names, and each one's Trainer takes only its own class of callback.
_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise ImportError('PilotCallback needs Lightning: pip install ".[lightning]" in the checkout')
_Callback: Any = type("_Callback", tuple(package.Callback for package in _PACKAGES), {})
_VALIDATION_NAMES = ("val_loss", "val/loss", "valid_loss", "valid/loss", "validation_loss")
_USE_PILOT = "Return Pilot(self, total_steps, ...) from configure_optimizers, and give it there."


class PilotCallback(_Callback):
    """Gives each optimizer a PilotLR, and hands it the losses and the passes over the data.

    A `Pilot` steers itself. It gets the same, and its `keep_best` acts when training is over.

    Args:
        total_steps: "auto" follows the Trainer. None is for a run whose length is unknown.
        monitor: the logged validation loss. By default `val_loss` or the like, if there is one.
            Over several loaders it is their mean.
        maximize: True if `monitor` is a measure such as accuracy, where higher is better.
        decay_on_stop: when something asks the Trainer to stop early, decay the rate first. On by
            default only with `total_steps=None`. In a run of known length, `max_time` is a pause.
        options: for `PilotLR`.

    `schedulers` holds those of the latest fit.
    """

    def __init__(
        self,
        total_steps: int | Literal["auto"] | None = "auto",
        *,
        monitor: str | None = None,
        maximize: bool = False,
        decay_on_stop: bool | None = None,
        **options: Any,
    ) -> None:
        if maximize and not monitor:
            raise UserError('maximize=True needs the name of a measure, as in monitor="val_acc".')
        self.maximize = maximize
        self.total_steps, self.monitor, self.options = total_steps, monitor, options
        self.decay_on_stop = total_steps is None if decay_on_stop is None else decay_on_stop
        self.schedulers: list[Scheduler] = []
        self._lengths: dict[Scheduler, int | None] = {}  # before any resume
        self._paces: dict[Scheduler, Pace] = {}
        self._saved_paces: list[dict[str, Any]] = []
        self._losses: list[Tensor] = []
        self._hooks: list[Any] = []
        self._averaging = self._losses_used = False
        self._stop: HeldStop | None = None
        self._last: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {"paces": [pace.state() for pace in self._paces.values()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved_paces = state["paces"]

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        # StochasticWeightAveraging had taken over, and brings back its own scheduler.
        self._averaging = any("anneal_epochs" in s for s in checkpoint.get("lr_schedulers", ()))

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """The optimizers exist by now, and Lightning has yet to restore the schedulers."""
        self.schedulers, self._paces, self._losses = [], {}, []
        averaging, self._averaging = self._averaging, False
        if averaging:
            return
        given = [config.scheduler for config in trainer.lr_scheduler_configs]
        if others := sorted({type(s).__name__ for s in given if not isinstance(s, Scheduler)}):
            warnings.warn(
                f"PilotLR replaces {' and '.join(others)}. Return the optimizer alone from "
                "configure_optimizers.",
                stacklevel=2,
            )
        # Asking also loads the training data, whose length is needed from here on.
        estimate = self.total_steps == "auto" and trainer.estimated_stepping_batches
        for optimizer in trainer.optimizers:
            own = scheduler_of(optimizer, given)
            scheduler = own or new_scheduler(
                optimizer, self.options | {"total_steps": self._length(trainer)}, _USE_PILOT
            )
            hold_ending(scheduler)
            self.schedulers.append(scheduler)
            if estimate and (own is None or own.total_steps == estimate):
                self._paces[scheduler] = Pace(scheduler)
        if self.options and all(scheduler_of(each, given) for each in trainer.optimizers):
            warnings.warn(
                f"PilotCallback builds no PilotLR here, so {', '.join(self.options)} is unused. "
                "Give it to the Pilot or PilotLR in configure_optimizers.",
                stacklevel=2,
            )
        self._lengths = {scheduler: scheduler.total_steps for scheduler in self.schedulers}
        config = _PACKAGES[0].utilities.types.LRSchedulerConfig
        trainer.strategy.lr_scheduler_configs = [
            config(scheduler, interval="step") for scheduler in self.schedulers
        ]

    def _length(self, trainer: Any, *start: int) -> int | None:
        if self.total_steps != "auto":
            return self.total_steps
        if (steps := steps_from(trainer, *start)) == math.inf:
            raise UserError(
                "Lightning cannot tell how long this run is. Set Trainer(max_steps=...), or use "
                "PilotCallback(total_steps=None), which decays the rate when the run is stopped."
            )
        return max(1, int(steps))

    def _in_charge(self, trainer: Any) -> list[Scheduler]:
        """Other callbacks may swap the schedulers."""
        current = [config.scheduler for config in trainer.lr_scheduler_configs]
        return [scheduler for scheduler in self.schedulers if scheduler in current]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        saved, self._saved_paces = dict(zip(self._paces, self._saved_paces, strict=False)), []
        stoppers = trainer.early_stopping_callbacks
        early = any(each.stopped_epoch or each.wait_count >= each.patience for each in stoppers)
        for scheduler in self._in_charge(trainer):
            if module.automatic_optimization:
                loader = trainer.fit_loop._combined_loader
                tell_passes(scheduler, loader, trainer.accumulate_grad_batches)
            else:
                self._step_by_hook(trainer, scheduler)
            undone = self.decay_on_stop and undo_stop(scheduler, self._lengths[scheduler], early)
            if (pace := self._paces.get(scheduler)) is None:
                continue
            if trainer.global_step and not scheduler.last_epoch:
                # A second fit, or a checkpoint of a run without a scheduler.
                scheduler.replan(self._length(trainer, trainer.current_epoch, trainer.global_step))
            state = saved.get(scheduler, {"marks": [], "follows": True})
            pace.resume(state["marks"], state["follows"] or undone)
        if self.decay_on_stop and not self._stop:
            self._stop = HeldStop(trainer, has_length=None not in self._lengths.values())
        # Lightning puts its checkpoints behind the callbacks that it is given, and they save last.
        self._last = _PACKAGES[0].callbacks.LambdaCallback(on_train_end=self._end)
        trainer.callbacks = [*trainer.callbacks, self._last]

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if self._stop:
            self._stop.before_batch(trainer, self._in_charge(trainer))

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        loss = loss.detach().float()
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            loss = loss / scaler.scale(torch.ones_like(loss))
        if self._losses_used:  # until now they were for any optimizer that stepped
            self._losses, self._losses_used = [], False
        self._losses.append(loss.mean() * trainer.accumulate_grad_batches)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Optimizer) -> None:
        self._losses_used = True
        if (scheduler := scheduler_of(optimizer, self._in_charge(trainer))) is None:
            return
        for loss in self._losses:
            scheduler.observe(loss)
        every = trainer.log_every_n_steps
        if every and (scheduler.last_epoch + 1) % every == 0:
            suffix = f"_{self.schedulers.index(scheduler)}" if len(self.schedulers) > 1 else ""
            for logger in trainer.loggers:
                rates = {f"pilot_lr{suffix}": max(scheduler.get_last_lr())}
                logger.log_metrics(rates, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _step_by_hook(self, trainer: Any, scheduler: Scheduler) -> None:
        """Under manual optimization Lightning steps no scheduler."""

        def step(*_: Any) -> None:
            if scheduler in self._in_charge(trainer):
                scheduler.step()

        self._hooks.append(innermost(scheduler.optimizer).register_step_post_hook(step))

    def on_train_batch_end(self, trainer: Any, module: Any, _: Any, batch: Any, index: int) -> None:
        schedulers = self._in_charge(trainer)
        for pace in (self._paces[each] for each in schedulers if each in self._paces):
            pace.after_batch(trainer, index)
        if self._stop:
            self._stop.after_batch(trainer, schedulers)

    def _end(self, trainer: Any, module: Any) -> None:
        """A time limit only pauses a run, and so does the Trainer's limit on a plan of its own."""
        for scheduler in self._in_charge(trainer):
            follows = scheduler in self._paces and self._paces[scheduler].follows
            end(scheduler, paused=is_out_of_time(trainer) if trainer.should_stop else not follows)
        self.on_exception(trainer)

    def on_exception(self, trainer: Any, *_: Any) -> None:
        trainer.callbacks = [each for each in trainer.callbacks if each is not self._last]
        self._last = None
        if self._stop:
            self._stop.release(trainer)
        self._stop = None
        while self._hooks:
            self._hooks.pop().remove()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        metrics = trainer.callback_metrics
        names = _validation_names(list(metrics), self.monitor, len(trainer.num_val_batches))
        for scheduler in self._in_charge(trainer) if names else ():
            mean = sum(float(metrics[name]) for name in names) / len(names)
            scheduler.observe_validation(mean, self.maximize)


def _validation_names(logged: list[str], monitor: str | None, loaders: int) -> list[str]:
    """With several loaders Lightning adds the index to a name, unless each has its own."""
    for wanted in [monitor] if monitor else _VALIDATION_NAMES:
        if wanted in logged:
            return [wanted]
        if names := [name for name in logged if name.startswith(f"{wanted}/dataloader_idx_")]:
            return names
    if monitor:
        raise UserError(
            f"PilotCallback's monitor is {monitor!r}, which is not logged. Log it in "
            f"validation_step, or choose one of {sorted(logged)}."
        )
    names = [name for name in logged if re.match(r"val(id|idation)?[\W_].*loss", name)]
    return names if len(names) == loaders > 1 else []
