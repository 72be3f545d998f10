"""Pilot or PilotLR in Hugging Face's Trainer: `PilotTrainer`, or `PilotMixin` before a subclass."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lrpilot.errors import UserError
from lrpilot.integrations.common import pilots_of, scheduler_of, tell_passes, undo_stop
from lrpilot.pilot import Pilot
from lrpilot.scheduler import PilotLR
from lrpilot.watch.groups import role_of
from lrpilot.watch.nesting import innermost
from lrpilot.watch.roles import param_groups

try:
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from transformers.trainer import PREFIX_CHECKPOINT_DIR, SCHEDULER_NAME
except ModuleNotFoundError as error:
    raise ImportError(
        'PilotTrainer needs Transformers: pip install ".[transformers]" in the checkout'
    ) from error

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object
_OVERRIDDEN = ("learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio")
_OF_THE_OPTIMIZER = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "optim")


class PilotMixin(_Trainer):
    """As in `class MyTrainer(PilotMixin, Seq2SeqTrainer): pass`.

    Args:
        pilot_optimizer: True trains with `Pilot`, in place of the Trainer's optimizer and PilotLR.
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
    def pilot(self) -> PilotLR:
        """Once training has begun. Accelerate may have wrapped it."""
        return getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        builds = getattr(self, "optimizer", None) is None
        if self.pilot_optimizer:  # each `train` is a run of its own, whose length is told later
            if builds or innermost(self.optimizer).state:
                options: Any = self.pilot_options | {"total_steps": None}
                self.optimizer: Any = Pilot(self.model, **options)
            return self.optimizer
        super().create_optimizer(*args, **kwargs)
        if builds and self.pilot_roles and not self.is_deepspeed_enabled:
            _split_by_role(self.optimizer, self.model)
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> Any:
        if self.pilot is None:
            optimizer = optimizer or self.optimizer
            _say_what_is_overridden(self.args, isinstance(innermost(optimizer), Pilot))
            options = {"total_steps": num_training_steps, **self.pilot_options}
            self.lr_scheduler: Any = scheduler_of(optimizer) or PilotLR(optimizer, **options)
            if self.pilot_optimizer:
                self.pilot.start_over(options["total_steps"])
            self._created_lr_scheduler: bool = True  # so that the next `train` makes a new one
        elif not isinstance(self.pilot, PilotLR):
            raise UserError(
                f"{type(self).__name__} sets the rate with PilotLR, but has been given a "
                f"{type(self.pilot).__name__}. Pass optimizers=(optimizer, None), and leave the "
                "scheduler out of any DeepSpeed config."
            )
        self._step_loss = 0.0
        self.pop_callback(_Plan)
        self.add_callback(_Plan(self.pilot, self.decay_on_stop))  # last, to hear all the others
        return self.lr_scheduler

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
            sets = self.eval_dataset if isinstance(self.eval_dataset, dict) else ()
            keys = [f"eval_{name}_loss" for name in sets] or ["eval_loss"]
            if losses := [metrics[key] for key in keys if key in metrics]:
                self.pilot.observe_validation(sum(losses) / len(losses))
        return metrics


class PilotTrainer(PilotMixin, Trainer):
    """`Trainer`, with the arguments of `PilotMixin` as well."""


class _Plan(TrainerCallback):
    """Fits the scheduler's plan to a resume, and puts off a stop until the rate has decayed."""

    def __init__(self, pilot: PilotLR, decay_on_stop: bool) -> None:
        self.pilot, self.decay_on_stop, self.length = pilot, decay_on_stop, pilot.total_steps
        self.epoch_began_at = -1

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        tell_passes(self.pilot, kwargs["train_dataloader"], args.gradient_accumulation_steps)
        length, taken = self.length, self.pilot.last_epoch
        if length == state.max_steps and 0 < state.global_step < length:
            length -= state.global_step - taken
            if not taken:  # the checkpoint held no scheduler
                self.pilot.replan(length)
        if self.decay_on_stop:
            undo_stop(self.pilot, length, _stopped_early(state))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.epoch_began_at = state.global_step

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # An epoch without a step means that the data has run out.
        if self.decay_on_stop and self.epoch_began_at < state.global_step < state.max_steps:
            if control.should_training_stop:
                self.pilot.decay()
            control.should_training_stop = self.pilot.finished
        # Now, since a checkpoint may follow. At the Trainer's own limit a longer plan only pauses.
        for pilot in pilots_of([self.pilot]) if control.should_training_stop else ():
            early = state.global_step < state.max_steps
            if early or pilot.scheduler.ending or self.length is None:
                pilot.finish()

    on_log = on_save = on_epoch_end = on_evaluate

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_evaluate(args, state, control)
        if self.decay_on_stop and self.pilot.finished:  # so that the decayed model competes
            control.should_evaluate |= args.eval_strategy == "steps"
            control.should_save |= args.save_strategy == "steps"


def _stopped_early(state: Any) -> bool:
    """By what the checkpoint says of `EarlyStoppingCallback`."""
    saved = state.stateful_callbacks.get("EarlyStoppingCallback", [])
    return any(
        each["attributes"]["early_stopping_patience_counter"]
        >= each["args"]["early_stopping_patience"]
        for each in (saved if isinstance(saved, list) else [saved])
    )


def _split_by_role(optimizer: Optimizer, model: nn.Module) -> None:
    """Each part keeps its group's settings, so the Trainer's choice of weight decay stays."""
    groups = optimizer.param_groups
    if any(role_of(group) or "param_names" in group for group in groups):
        return
    home = {id(tensor): i for i, group in enumerate(groups) for tensor in group["params"]}
    parts: dict[tuple[str | None, int], list[Tensor]] = {}
    for by_role in param_groups(model):
        for tensor in by_role["params"]:
            if id(tensor) in home:
                parts.setdefault((by_role["role"], home.pop(id(tensor))), []).append(tensor)
    if not home:  # else it holds tensors that are not the model's, and is left as it is
        groups[:] = [
            groups[i] | {"params": part, "role": role} for (role, i), part in parts.items()
        ]


def _say_what_is_overridden(arguments: TrainingArguments, by_pilot: bool) -> None:
    fields = TrainingArguments.__dataclass_fields__
    names = _OVERRIDDEN + _OF_THE_OPTIMIZER * by_pilot
    values = {name: getattr(arguments, name) for name in names if name in fields}
    given = [name for name, value in values.items() if value and value != fields[name].default]
    who = "Pilot chooses the step, the rate" if by_pilot else "PilotLR chooses the rate"
    if given:
        warnings.warn(
            f"{who}, the warm-up and the decay, so it overrides "
            f"{', '.join(given)}. To cap the rate, pass pilot_options={{'max_lr': ...}}.",
            stacklevel=2,
        )
