"""Who takes part in a comparison: the table of methods, and the controllers."""

import hashlib
import importlib.util
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lrpilot import checkpoint
from lrpilot.commands.compare import methods
from lrpilot.commands.compare.loop import Method
from lrpilot.envs import ENV_IDS
from lrpilot.errors import UserError, refuse

REFERENCE = "linear"
SHIPPED = "shipped"
OPTIMIZER = "pilot-optimizer"  # "pilot" is PilotLR


@dataclass(frozen=True)
class Kind:
    label: str
    build: Callable[..., Method]  # from the task, the model, and the keywords that `takes` names
    # Of "rate", "checkpoint" and "seed". The first is swept, and the second is each controller's.
    takes: tuple[str, ...] = ()
    usual: bool = True  # whether it runs without being asked for
    package: str | None = None  # that it needs


METHODS = {
    "pilot": Kind("PilotLR", methods.pilot_lr, ("checkpoint",)),
    OPTIMIZER: Kind("Pilot", methods.pilot, ("checkpoint",)),
    "untrained": Kind("Untrained controller", methods.untrained, ("checkpoint",), usual=False),
    "replay": Kind("Another task's actions", methods.replay, ("checkpoint", "seed"), usual=False),
    "default": Kind("Untuned default", methods.default),
    REFERENCE: Kind("Warm-up and linear decay", methods.linear, ("rate",)),
    "cosine": Kind("Cosine", methods.cosine, ("rate",), usual=False),
    "onecycle": Kind("OneCycle", methods.one_cycle, ("rate",), usual=False),
    "schedule-free": Kind(
        "Schedule-Free", methods.schedule_free, ("rate",), package="schedulefree"
    ),
    "prodigy": Kind("Prodigy", methods.prodigy, package="prodigyopt"),
}


@dataclass(frozen=True)
class Controller:
    name: str
    path: str | None = None  # None is the method's own shipped one
    training_runs: int = 0  # that the user paid for
    for_pilot: bool = field(default=False, compare=False)  # and not for PilotLR


@dataclass(frozen=True)
class Entrant:
    method: str
    controller: Controller | None = None

    @property
    def kind(self) -> Kind:
        return METHODS[self.method]

    @property
    def label(self) -> str:
        return self.kind.label + (f", {self.controller.name}" if self.controller else "")


def is_for_pilot(path: str) -> bool:
    return checkpoint.load(path)["settings"].get("trainee_optimizer") == "pilot"


def controller_record(path: str | os.PathLike | None) -> dict[str, Any]:
    """None is the shipped one. The hash is the one that `sha256sum` prints."""
    state = checkpoint.load(file := Path(path or checkpoint.SHIPPED))
    if (env := state["settings"].get("env")) not in ENV_IDS:
        raise UserError(f"{path} was trained on {env!r}; use one of {', '.join(ENV_IDS)}.")
    return {"sha256": hashlib.sha256(file.read_bytes()).hexdigest(), "episodes": state["episodes"]}


def _shortest_name(path: str, paths: Sequence[str]) -> str:
    """The file's name, with as many of its folders as set it apart from the others."""
    ours, *others = (Path(one).resolve().with_suffix("").parts[1:] for one in (path, *paths))
    for count in range(1, len(ours)):
        name = "/".join(ours[-count:])
        if name != SHIPPED and all(one == ours or one[-count:] != ours[-count:] for one in others):
            return name
    return "/".join(ours)


def read_controllers(words: Sequence[str], folder: Path) -> list[Controller]:
    """From NAME=PATH or PATH. Each is copied to `folder`: a trainer may still be saving it."""
    pairs = [("", word) if Path(word).exists() else word.split("=", 1) for word in words]
    paths, controllers = [pair[-1] for pair in pairs], list[Controller]()
    refuse(
        [
            f"--checkpoint is {w!r}; it must be PATH or NAME=PATH."
            for w, p in zip(words, paths, strict=True)
            if not p
        ]
    )
    for *given, path in pairs:
        runs = controller_record(path)["episodes"]
        name = "".join(given) or _shortest_name(path, paths)
        if name in (SHIPPED, *(controller.name for controller in controllers)):
            raise UserError(
                f"Two controllers are called {name!r}. Give {path} another name: NAME={path}."
            )
        copy = shutil.copyfile(path, folder / f"{len(controllers)}.dat")
        controllers.append(Controller(name, str(copy), runs, is_for_pilot(str(copy))))
    return controllers


def choose_entrants(
    asked: Sequence[str] | None, controllers: Sequence[Controller] = ()
) -> list[Entrant]:
    """In the order of the table, with the user's controllers before the shipped one."""
    names = [name for name in METHODS if (name in asked if asked else METHODS[name].usual)]
    missing = [n for n in names if (p := METHODS[n].package) and not importlib.util.find_spec(p)]
    cure = 'Run `pip install ".[baselines]"` in the checkout.'
    if asked:
        refuse([f"{name} is not installed. {cure}" for name in missing])
    elif missing:
        print(f"Leaving out what is not installed: {', '.join(missing)}. {cure}")
    steered = [name for name in names if "checkpoint" in METHODS[name].takes]
    own = {n: [one for one in controllers if one.for_pilot == (n == OPTIMIZER)] for n in steered}
    refuse(
        [
            f"None of these --methods uses the --checkpoint {one.name}. Add "
            f"{OPTIMIZER if one.for_pilot else 'pilot'} to them."
            for one in controllers
            if not any(one in each for each in own.values())
        ]
    )
    return [
        Entrant(name, controller)
        for name in names
        if name not in missing
        for controller in ([*own[name], Controller(SHIPPED)] if name in steered else [None])
    ]
