"""The keys of stored runs. Two runs share one only if they are the same run."""

import functools
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import torch

from lrpilot.commands.compare.entrants import Entrant
from lrpilot.commands.compare.loop import train
from lrpilot.commands.compare.methods import linear
from lrpilot.tasks.base import BaseTask
from lrpilot.tasks.fingerprint import digest, fingerprint

_PACKAGE = Path(__file__).parents[2]


def _behaviour(task: BaseTask) -> str:
    """Of one whole run, which shows a setting wherever it came from and however late it acts."""
    # A GPU sums gradients in no fixed order, so there a run repeats only if its weights stay still.
    rate = task.traits.rate if task.device.type == "cpu" else 0.0
    run = train(task, 0, functools.partial(linear, task, rate=rate))
    # The first weights' scores still speak if the run diverges.
    scores = [
        task.score(m, part) for m in (task.new_model(0), run.model) for part in ("val", "test")
    ]
    return digest([run.losses, [(score.loss, score.objective) for score in scores]])


def _own_code() -> str:
    """With the shipped controllers."""
    paths = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".dat"))
    return digest([str(torch.__version__), *map(Path.read_bytes, paths)])


def task_keys(task: BaseTask, seeds: Iterable[int]) -> dict[int, str]:
    shared = [_behaviour(task), task.validations, _own_code()]
    return {seed: digest([shared, seed, fingerprint(task, seed)]) for seed in seeds}


def entrant_key(entrant: Entrant) -> str:
    """A controller counts by its content, and not by its name."""
    path, package = entrant.controller and entrant.controller.path, entrant.kind.package
    content = path and Path(path).read_bytes()
    return digest([entrant.method, content, package and metadata.version(package)])
