"""The environments' keywords, which are also the trainer's flags."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from lrpilot.control.formulations import FORMULATIONS, PILOT
from lrpilot.errors import UserError
from lrpilot.fields import COUNT, NOT_NEGATIVE, POSITIVE, bad_values, option, up_to
from lrpilot.tasks.options import WIDTH, TaskOptions

DEFAULT_NOISE = 1e-5
_STEPS = up_to(10**7)


def steps_or_epoch(text: str) -> int | str:
    return int(text) if text.lstrip("-").isdigit() else text


@dataclass(frozen=True, kw_only=True)
class EnvOptions(TaskOptions):
    """Episodes of the learning-rate environments"""

    family: bool = option(
        False, "draw a new small task for every episode, in place of one data set and architecture"
    )
    steps_range: tuple[int, int] | None = option(
        None,
        "each episode draws its optimizer steps between these two, log-uniformly",
        (
            lambda ends: len(ends) == 2 and all(map(_STEPS[0], ends)) and ends[0] <= ends[1],
            f"LOW and HIGH in that order, each {_STEPS[1]}",
        ),
        nargs="+",
        metavar="STEPS",
    )
    stand_in_widths: tuple[int, ...] | None = option(
        None,
        "each episode draws one of these as its --width; the trainer then takes the run of "
        "--width and --steps as its target",
        (lambda widths: len(widths) > 0 and all(map(WIDTH[0], widths)), "each " + WIDTH[1]),
        nargs="+",
    )
    controls: str = option(
        "level",
        "what LRPilot-v0 sets: one level, or also a factor for each role and the momentum "
        "(default: all for a new run of the trainer, level in gymnasium.make)",
        choices=("level", "all"),
    )
    back_off: bool | None = option(
        None,
        "cut the rate when the loss blows up, as PilotLR does (default: with all controls)",
    )
    max_steps: int = option(30, "decisions in an episode", up_to(100_000))
    update_freq: int | str = option(
        5,
        "optimizer steps a decision, or 'epoch'; a mean for LRPilot-v0",
        (lambda value: value == "epoch" or _STEPS[0](value), _STEPS[1] + ", or 'epoch'"),
        type=steps_or_epoch,
    )
    val_freq: int | None = option(
        None,
        "LRPilot-v0: decisions between validations; the return stays the same "
        "(default: 1 in gymnasium.make, only at the end in the trainer)",
        COUNT,
    )
    stretches: int = option(
        1,
        "with all controls: equal parts of a run. Each has noise and a reward of its own, from the "
        "averaged weights, and the critic divides the credit",
        up_to(8),
    )
    initial_lr: float | None = option(
        None,
        "the first rate (default: a level of 1e-5 for LRPilot-v0, or 1e-3 when all controls are "
        "trained from scratch; else 1e-2, 1e-3 or 1e-4)",
        POSITIVE,
    )
    action_range: float | None = option(
        None,
        "the largest factor in one decision (default: e^2 for LRPilot-v0, else 1.05)",
        (lambda value: 1 < value < math.inf, "above 1"),
    )
    lr_noise: float = option(
        0.0,
        f"Gaussian noise on the rate, {DEFAULT_NOISE} if given bare; not for LRPilot-v0",
        NOT_NEGATIVE,
        nargs="?",
        const=DEFAULT_NOISE,
    )
    fast: bool = option(True, "rewritten convolutions, fused optimizers and CUDA graphs")
    stack: bool | None = option(
        None, "train a batch of environments with stacked weights (default: where it is faster)"
    )
    precision: str = option(
        "auto",
        "autocast type; auto is bf16, or failing that fp16, on CUDA. On the CPU it is fp32, or "
        "bf16 for a ResNet with all controls where the processor has it",
        choices=("auto", "fp32", "bf16", "fp16"),
    )

    def conflicts(self, env_id: str) -> list[str]:
        if self.task == ():
            return ["task is an empty list. Give at least one."]
        says = [name for name in ("task", "family", "stand_in_widths") if getattr(self, name)]
        if len(says) > 1:
            return [f"{says[0]} and {says[1]} both say what to train. Leave one out."]
        if self.stretches > 1 and (self.controls != "all" or self.max_steps < 2 * self.stretches):
            return ["stretches needs all controls, and max_steps of at least twice its number."]
        if FORMULATIONS[env_id, "level"].kind != "direct":
            return [f"lr_noise is not for {env_id}; leave it out."] if self.lr_noise else []
        given = {"family": self.family, "val_freq": (self.val_freq or 1) > 1}
        given["controls"] = (env_id, self.controls) not in FORMULATIONS
        return [f"{name} is only for {PILOT}; leave it out." for name in given if given[name]]


ENV_KEYWORDS = tuple(field.name for field in dataclasses.fields(EnvOptions))


def checked_options(env_id: str, keywords: dict[str, Any]) -> EnvOptions:
    if unknown := sorted(set(keywords) - set(ENV_KEYWORDS)):
        raise UserError(f"Unknown option {', '.join(unknown)}. Use {', '.join(ENV_KEYWORDS)}.")
    if keywords.get("lr_noise") is True:
        keywords = {**keywords, "lr_noise": DEFAULT_NOISE}
    options = EnvOptions(**keywords)
    if problems := bad_values(options, spell=str) or options.conflicts(env_id):
        raise UserError(" ".join(problems))
    return options
