"""PilotLR in Lightning: `Trainer(callbacks=[PilotCallback()])`."""

import importlib
import importlib.util
import math
import sys
import warnings
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from lrpilot.errors import UserError
from lrpilot.scheduler import PilotLR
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


class PilotCallback(_Callback):
    """Gives each optimizer a PilotLR, and hands it the losses.

    Args:
        total_steps: "auto" asks the Trainer. None is for a run whose length is unknown.
        monitor: the logged validation loss. By default `val_loss` or the like, if there is one.
        decay_on_stop: when something asks the Trainer to stop early, decay the rate first. On by
            default only with `total_steps=None`.
        options: for `PilotLR`.

    `schedulers` holds those of the latest fit.
    """

    def __init__(
        self,
        total_steps: int | Literal["auto"] | None = "auto",
        *,
        monitor: str | None = None,
        decay_on_stop: bool | None = None,
        **options: Any,
    ) -> None:
        self.total_steps, self.monitor, self.options = total_steps, monitor, options
        self.decay_on_stop = total_steps is None if decay_on_stop is None else decay_on_stop
        self.schedulers: list[PilotLR] = []
        self._losses: list[Tensor] = []
        self._stepped: list[PilotLR] = []
        self._averaging = False
        self._own_min_steps: list[int | None] = []  # while ours stands in for it

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        # StochasticWeightAveraging had taken over, and brings back its own scheduler.
        self._averaging = any("anneal_epochs" in s for s in checkpoint.get("lr_schedulers", ()))

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """The optimizers exist by now, and Lightning has yet to restore the schedulers."""
        self.schedulers, self._losses, self._stepped = [], [], []
        averaging, self._averaging = self._averaging, False
        if averaging:
            return
        given = [config.scheduler for config in trainer.lr_scheduler_configs]
        if others := sorted({type(s).__name__ for s in given if not isinstance(s, PilotLR)}):
            warnings.warn(
                f"PilotLR replaces {' and '.join(others)}. Return the optimizer alone from "
                "configure_optimizers.",
                stacklevel=2,
            )
        pilots = [scheduler for scheduler in given if isinstance(scheduler, PilotLR)]
        for optimizer in trainer.optimizers:
            own = _scheduler_of(optimizer, pilots)
            self.schedulers.append(own or PilotLR(optimizer, self._length(trainer), **self.options))
        config = _PACKAGES[0].utilities.types.LRSchedulerConfig
        trainer.strategy.lr_scheduler_configs = [
            config(scheduler, interval="step") for scheduler in self.schedulers
        ]

    def _length(self, trainer: Any) -> int | None:
        if self.total_steps != "auto":
            return self.total_steps
        steps = trainer.estimated_stepping_batches
        if steps in (-1, math.inf):
            raise UserError(
                "Lightning cannot tell how long this run is. Set Trainer(max_steps=...), or use "
                "PilotCallback(total_steps=None), which decays the rate when the run is stopped."
            )
        if trainer.max_steps > 0:  # it counts the steps of all optimizers together
            steps = min(steps, math.ceil(trainer.max_steps / len(trainer.optimizers)))
        return max(1, steps)

    def _in_charge(self, trainer: Any) -> list[PilotLR]:
        """Other callbacks may swap the schedulers."""
        current = [config.scheduler for config in trainer.lr_scheduler_configs]
        return [scheduler for scheduler in self.schedulers if scheduler in current]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        done = trainer.global_step // max(1, len(trainer.optimizers))
        for scheduler in self._in_charge(trainer):
            if done and not scheduler.last_epoch and self.total_steps == "auto":
                # A second fit, or a checkpoint of a run without a scheduler.
                scheduler.replan(max(1, (self._length(trainer) or 0) - done))
        if self.decay_on_stop and not self._own_min_steps:
            # Lightning puts off a stop until min_steps, whichever callback asks and whenever.
            self._own_min_steps = [trainer.min_steps]
            trainer.fit_loop.epoch_loop.min_steps = sys.maxsize

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if self._own_min_steps and trainer.should_stop:
            for scheduler in self._in_charge(trainer):
                scheduler.decay()

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        self._finish_manual_steps()
        loss = loss.detach().float()
        if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
            loss = loss / scaler.scale(torch.ones_like(loss))
        self._losses.append(loss.mean() * trainer.accumulate_grad_batches)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Optimizer) -> None:
        losses, self._losses = self._losses, []
        if (scheduler := _scheduler_of(optimizer, self._in_charge(trainer))) is None:
            return
        for loss in losses:
            scheduler.observe(loss)
        if not module.automatic_optimization:
            self._stepped.append(scheduler)
        every = trainer.log_every_n_steps
        if every and (scheduler.last_epoch + 1) % every == 0:
            suffix = f"_{self.schedulers.index(scheduler)}" if len(self.schedulers) > 1 else ""
            for logger in trainer.loggers:
                rates = {f"pilot_lr{suffix}": max(scheduler.get_last_lr())}
                logger.log_metrics(rates, step=trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _finish_manual_steps(self) -> None:
        while self._stepped:
            self._stepped.pop(0).step()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._finish_manual_steps()
        schedulers = self._in_charge(trainer)
        in_use = [scheduler for scheduler in schedulers if scheduler.last_epoch]
        if self._own_min_steps and in_use and all(scheduler.finished for scheduler in in_use):
            trainer.should_stop = True  # a resume in the middle of the decay has forgotten it
            self._allow_stop(trainer)
        elif not schedulers:
            self._allow_stop(trainer)

    def _allow_stop(self, trainer: Any) -> None:
        if self._own_min_steps:
            trainer.fit_loop.epoch_loop.min_steps = self._own_min_steps.pop()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._allow_stop(trainer)

    def on_exception(self, trainer: Any, *_: Any) -> None:
        self._allow_stop(trainer)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        metrics = trainer.callback_metrics
        if self.monitor and self.monitor not in metrics:
            raise UserError(
                f"PilotCallback's monitor is {self.monitor!r}, which is not logged. Log it in "
                f"validation_step, or choose one of {sorted(metrics)}."
            )
        if name := self.monitor or next((n for n in _VALIDATION_NAMES if n in metrics), None):
            for scheduler in self._in_charge(trainer):
                scheduler.observe_validation(metrics[name])


def _scheduler_of(optimizer: Optimizer, schedulers: list[PilotLR]) -> PilotLR | None:
    return next((s for s in schedulers if innermost(s.optimizer) is innermost(optimizer)), None)
