"""Pilot or PilotLR in Hugging Face's Trainer: `PilotTrainer`, or `PilotMixin` before a subclass."""

import copy
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lrpilot.errors import UserError
from lrpilot.integrations.common import (
    Scheduler,
    end,
    hold_ending,
    new_scheduler,
    plan_for,
    scheduler_of,
    tell_passes,
    undo_stop,
)
from lrpilot.integrations.transformers_optimizer import pilot_like, split_by_role
from lrpilot.pilot import Pilot
from lrpilot.watch.nesting import innermost

try:
    from transformers import Trainer, TrainerCallback
    from transformers.trainer import PREFIX_CHECKPOINT_DIR, SCHEDULER_NAME
    from transformers.training_args import OptimizerNames
except ModuleNotFoundError as error:
    raise ImportError(
        'PilotTrainer needs Transformers: pip install ".[transformers]" in the checkout'
    ) from error

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object
_OVERRIDDEN = ("learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio")
_OF_THE_OPTIMIZER = ("adam_beta1", "adam_beta2", "adam_epsilon", "optim")
_USE_PILOT = "Pass pilot_optimizer=True."


class PilotMixin(_Trainer):
    """As in `class MyTrainer(PilotMixin, Seq2SeqTrainer): pass`.

    Validation is judged by `metric_for_best_model`, or without one by `eval_loss`.

    Args:
        pilot_optimizer: True trains with `Pilot`, in place of the Trainer's optimizer and PilotLR.
            It takes that optimizer's weights, any weight decay, and the ratios between its rates.
        pilot_options: for `PilotLR`, or for `Pilot`.
        pilot_roles: False keeps the Trainer's own groups, as a checkpoint made with those needs.
        decay_on_stop: when a callback asks to stop early, decay the rate first. A resume goes back
            to the planned run.
    """

    def __init__(
        self,
        *args: Any,
        pilot_optimizer: bool = False,
        pilot_options: dict[str, Any] | None = None,
        pilot_roles: bool = True,
        decay_on_stop: bool = False,
        **kwargs: Any,
    ) -> None:
        self.pilot_options, self.pilot_roles = dict(pilot_options or {}), pilot_roles
        self.pilot_optimizer, self.decay_on_stop = pilot_optimizer, decay_on_stop
        self._step_loss: Tensor | float = 0.0
        super().__init__(*args, **kwargs)
        if pilot_optimizer and (self.optimizer or self.optimizer_cls_and_kwargs):
            raise UserError("pilot_optimizer=True builds the optimizer. Leave your own one out.")
        if pilot_optimizer and self.is_deepspeed_enabled:
            raise UserError("Pilot cannot run under DeepSpeed. Leave pilot_optimizer out.")

    @property
    def pilot(self) -> Scheduler:
        """Once training has begun. Accelerate may have wrapped it."""
        return getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        builds = getattr(self, "optimizer", None) is None
        if not self.pilot_optimizer:
            super().create_optimizer(*args, **kwargs)
            if builds and self.pilot_roles and not self.is_deepspeed_enabled:
                split_by_role(self.optimizer, self.model)
        elif builds or innermost(self.optimizer).state:  # each `train` is a run of its own
            # A plain AdamW costs nothing until it steps, and shows what a subclass would train.
            given: Any = self.args
            self.args: Any = copy.copy(given)
            self.args.optim, self.args.optim_args = OptimizerNames.ADAMW_TORCH, None
            try:
                self.optimizer: Any = None
                super().create_optimizer(*args, **kwargs)
            finally:
                self.args = given
            self.optimizer = pilot_like(self, self.pilot_options)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        if self.pilot is None:
            optimizer = optimizer or self.optimizer
            self._say_what_is_overridden(optimizer)
            options = {"total_steps": num_training_steps, **self.pilot_options}
            own = scheduler_of(optimizer)
            self.lr_scheduler: Any = own or new_scheduler(optimizer, options, _USE_PILOT)
            if self.pilot_optimizer:
                self.lr_scheduler.start_over(options["total_steps"])
            self._created_lr_scheduler: bool = True  # so that the next `train` makes a new one
        elif not isinstance(self.pilot, Scheduler):
            raise UserError(
                f"{type(self).__name__} sets the rate with PilotLR, but has been given a "
                f"{type(self.pilot).__name__}. Pass optimizers=(optimizer, None), and leave the "
                "scheduler out of any DeepSpeed config."
            )
        self._step_loss = 0.0
        hold_ending(self.pilot)
        self.pop_callback(_Plan)
        self.pop_callback(_End)
        # First, since the others may export the model.
        self.callback_handler.callbacks.insert(0, _End(self.pilot))
        self.add_callback(_Plan(self.pilot, self.decay_on_stop))  # last, to hear all the others
        return self.lr_scheduler

    def _say_what_is_overridden(self, optimizer: Optimizer) -> None:
        by_pilot = isinstance(innermost(optimizer), Pilot)
        heeds_decay = self.pilot_optimizer and "weight_decay" not in self.pilot_options
        names = _OVERRIDDEN + (("weight_decay",) * (not heeds_decay) + _OF_THE_OPTIMIZER) * by_pilot
        # A subclass has its own defaults, and may turn one of None into 0.
        defaults = {name: field.default for name, field in self.args.__dataclass_fields__.items()}
        given = [
            n for n in names if n in defaults and (getattr(self.args, n) or 0) != (defaults[n] or 0)
        ]
        who = "Pilot chooses the step, the rate" if by_pilot else "PilotLR chooses the rate"
        if given:
            warnings.warn(
                f"{who}, the warm-up and the decay, so it overrides "
                f"{', '.join(given)}. To cap the rate, pass pilot_options={{'max_lr': ...}}.",
                stacklevel=2,
            )
        if self.pilot_options and not self.pilot_optimizer and scheduler_of(optimizer):
            warnings.warn(
                f"pilot_options is unused, since the optimizer is built already. Give "
                f"{', '.join(self.pilot_options)} to Pilot itself.",
                stacklevel=2,
            )

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        card = Path(self.args.output_dir, "README.md")
        if self.is_world_process_zero() and card.exists():
            text = card.read_text("utf-8")
            by_pilot = self.pilot_optimizer or isinstance(innermost(self.optimizer), Pilot)
            for name, value in _what_ran(by_pilot).items():
                # The line of the optimizer may run on into a second one.
                line = "" if value is None else f"- {name}: {value}\n"
                text = re.sub(rf"(?m)^- {name}: .*\n(\w.*\n)?", line, text)
            card.write_text(text, "utf-8")

    def _save_checkpoint(self, model: nn.Module, trial: Any, **kwargs: Any) -> None:
        if self.args.save_only_model and self.args.should_save:  # the scheduler's state is small
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            (folder := Path(self._get_output_dir(trial), name)).mkdir(parents=True, exist_ok=True)
            torch.save(self.pilot.state_dict(), folder / SCHEDULER_NAME)
        super()._save_checkpoint(model, trial, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        try:
            super()._load_optimizer_and_scheduler(checkpoint)
        except ValueError as error:
            if "parameter group" not in str(error):
                raise
            raise UserError(
                f"The optimizer in {checkpoint} has other groups than this one. If that run used "
                "PilotLR without roles, pass pilot_roles=False. If it used another scheduler, load "
                "the model from that folder and start a new run."
            ) from error
        if checkpoint and not self.pilot.last_epoch and Path(checkpoint, SCHEDULER_NAME).exists():
            state = torch.load(Path(checkpoint, SCHEDULER_NAME), "cpu", weights_only=True)
            self.pilot.load_state_dict(state)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        share = super().training_step(*args, **kwargs)  # of the loss of the whole optimizer step
        self._step_loss = self._step_loss + share.detach().float()
        if self.accelerator.sync_gradients:
            self.pilot.observe(self._step_loss)
            self._step_loss = 0.0
        return share

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics = super().evaluate(*args, **kwargs)
        # With several validation sets, the Trainer's own call makes one more for each of them.
        if self.is_in_train and not args and kwargs.get("eval_dataset") is None:
            chosen = self.args.metric_for_best_model
            name = (chosen or "loss").removeprefix("eval_")
            sets = self.eval_dataset if isinstance(self.eval_dataset, dict) else ()
            keys = [f"eval_{name}"] if chosen or not sets else [f"eval_{s}_loss" for s in sets]
            if values := [metrics[key] for key in keys if key in metrics]:
                maximize = bool(chosen and self.args.greater_is_better)
                self.pilot.observe_validation(sum(values) / len(values), maximize)
        return metrics


class PilotTrainer(PilotMixin, Trainer):
    """`Trainer`, with the arguments of `PilotMixin` as well."""


class _Plan(TrainerCallback):
    """Fits the plan to the steps that are left, and puts off a stop until the rate has decayed."""

    def __init__(self, pilot: Scheduler, decay_on_stop: bool) -> None:
        self.pilot, self.decay_on_stop, self.length = pilot, decay_on_stop, pilot.total_steps
        self.epoch_began_at = -1

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        tell_passes(self.pilot, kwargs["train_dataloader"], args.gradient_accumulation_steps)
        if self.decay_on_stop:
            missed = state.global_step - self.pilot.last_epoch
            shortens = self.length == state.max_steps > state.global_step
            undo_stop(
                self.pilot,
                state.max_steps - missed if shortens else self.length,
                _stopped_early(state),
            )
        self._follow(state)  # a checkpoint may have held no scheduler
        # Sentence Transformers writes its card with every model that it saves, from these.
        card = getattr(kwargs["model"], "model_card_data", None)
        ran = _what_ran(isinstance(self.pilot.optimizer, Pilot))
        for key in ("all_hyperparameters", "non_default_hyperparameters"):
            if listed := getattr(card, key, None):
                values = {name: ran.get(name, value) for name, value in listed.items()}
                setattr(card, key, {n: v for n, v in values.items() if n not in ran or v})

    def _follow(self, state: Any) -> None:
        if _follows(self.pilot, state):
            plan_for(self.pilot, state.max_steps - state.global_step)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.epoch_began_at = state.global_step

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # An epoch without a step means that the data has run out.
        if self.decay_on_stop and self.epoch_began_at < state.global_step < state.max_steps:
            if control.should_training_stop:
                self.pilot.decay()
            control.should_training_stop = self.pilot.finished

    on_log = on_save = on_epoch_end = on_evaluate

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._follow(state)
        self.on_evaluate(args, state, control)
        if self.decay_on_stop and self.pilot.finished:  # so that the decayed model competes
            control.should_evaluate |= args.eval_strategy == "steps"
            control.should_save |= args.save_strategy == "steps"


class _End(TrainerCallback):
    def __init__(self, pilot: Scheduler) -> None:
        self.pilot = pilot

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The last checkpoint has been saved, and the Trainer has loaded any best one."""
        if not (args.load_best_model_at_end and state.best_model_checkpoint):
            at_limit = state.global_step >= state.max_steps
            end(self.pilot, paused=at_limit and not _follows(self.pilot, state))


def _follows(pilot: Scheduler, state: Any) -> bool:
    """Whether the plan is the Trainer's, which also counts the steps that GradScaler skips."""
    missed = state.global_step - pilot.last_epoch
    return bool(pilot.total_steps and 0 <= state.max_steps - pilot.total_steps <= missed)


def _what_ran(by_pilot: bool) -> dict[str, str | None]:
    """For the entries of a model card that would name unused settings. None drops one."""
    name = "lrpilot.Pilot" if by_pilot else "lrpilot.PilotLR"
    unused = (*_OVERRIDDEN, "lr_scheduler_warmup_steps", "lr_scheduler_warmup_ratio")
    ran: dict[str, str | None] = dict.fromkeys(unused + _OF_THE_OPTIMIZER * by_pilot)
    ran |= {"learning_rate": f"chosen by {name}", "lr_scheduler_type": name}
    return ran | dict.fromkeys(("optim", "optimizer") * by_pilot, name)


def _stopped_early(state: Any) -> bool:
    """By what the checkpoint says of `EarlyStoppingCallback`."""
    saved = state.stateful_callbacks.get("EarlyStoppingCallback", [])
    return any(
        each["attributes"]["early_stopping_patience_counter"]
        >= each["args"]["early_stopping_patience"]
        for each in (saved if isinstance(saved, list) else [saved])
    )
