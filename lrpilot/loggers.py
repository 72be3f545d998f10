"""Copies of the metrics file's numbers in TensorBoard and Weights & Biases."""

import contextlib
import importlib.util
import math
import numbers
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

WANDB_PATIENCE = 30.0  # seconds, for each of logging in, starting and finishing


def missing_extras(tensorboard: bool, wandb: bool) -> list[str]:
    """A message for each logger that is wanted but not installed."""
    wanted = [("--tensorboard-logger", "tensorboard", tensorboard), ("--wandb", "wandb", wandb)]
    return [
        f'{flag} needs the {extra} package: run pip install ".[{extra}]" in the checkout'
        for flag, extra, on in wanted
        if on and not _installed(extra)
    ]


def _installed(package: str) -> bool:
    # A folder of old runs named `wandb` imports too, as a namespace package, which has no origin.
    spec = importlib.util.find_spec(package)
    return spec is not None and spec.origin is not None


class _TensorBoard:
    """Writes the event file itself: `SummaryWriter` would meet a full disk in another thread."""

    def __init__(self, directory: Path, name: str) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = directory / "tensorboard" / name
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._event: Any = Event
        self._file = RecordWriter(path.open("wb"))
        self._started = False
        self._last: dict[str, int] = {}

    def write(self, step: int, scalars: dict[str, float]) -> None:
        if not self._started:
            self._started = True
            self._append(file_version="brain.Event:2")
            # Hides what an overwritten run, or one killed after its checkpoint, logged past here.
            self._append(step=step + 1, session_log={"status": "START"})
        for tag, value in scalars.items():
            # TensorBoard drops points unless a curve's steps rise, and workers' records cross.
            self._last[tag] = max(step, self._last.get(tag, -1) + 1)
            self._append(
                step=self._last[tag], summary={"value": [{"tag": tag, "simple_value": value}]}
            )
        self._file.flush()

    def _append(self, **fields: Any) -> None:
        self._file.write(self._event(wall_time=time.time(), **fields).SerializeToString())

    def close(self) -> None:
        self._file.close()


class _Wandb:
    def __init__(self, directory: Path, name: str, config: dict[str, Any]) -> None:
        import wandb

        directory.mkdir(parents=True, exist_ok=True)
        settings: dict[str, Any] = {
            "console": "off",
            "x_disable_meta": True,  # the command line, which may hold a secret
            "login_timeout": WANDB_PATIENCE,
            "init_timeout": WANDB_PATIENCE,
        }
        if hasattr(wandb.Settings(), "finish_timeout"):
            settings["finish_timeout"] = WANDB_PATIENCE
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "lrpilot"),
            name=os.environ.get("WANDB_NAME", name),
            group=os.environ.get("WANDB_RUN_GROUP", name),
            dir=str(directory),
            config=config,
            settings=wandb.Settings(**settings),
        )
        if self._run.disabled:
            raise RuntimeError("it is disabled or not logged in; run `wandb login`")
        # Its own step counter would merge the records that share a step.
        self._run.define_metric("steps")
        self._run.define_metric("*", step_metric="steps")

    def write(self, step: int, scalars: dict[str, float]) -> None:
        self._run.log({"steps": step, **scalars})

    def close(self) -> None:
        self._run.finish()


class Loggers:
    """Logs each record's finite numbers as KIND/KEY against its `steps`.

    A logger that fails is dropped, with one call of `warn`. No method raises on its account.
    """

    def __init__(
        self,
        directory: Path,
        name: str,
        config: dict[str, Any],
        *,
        tensorboard: bool,
        wandb: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._warn = warn
        self._live: dict[str, _TensorBoard | _Wandb] = {}
        if tensorboard:
            with self._dropping("TensorBoard"):
                self._live["TensorBoard"] = _TensorBoard(directory, name)
        if wandb:
            with self._dropping("wandb"):
                self._live["wandb"] = _Wandb(directory, name, config)

    def write(self, record: dict[str, Any]) -> None:
        for label, logger in list(self._live.items()):
            with self._dropping(label):
                logger.write(int(record["steps"]), _scalars(record))

    def close(self) -> None:
        for label in list(self._live):
            with self._dropping(label):
                self._live.pop(label).close()

    @contextlib.contextmanager
    def _dropping(self, label: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(
                f"{label} logging has stopped ({type(error).__name__}: {error}). "
                "The metrics file is not affected."
            )
            if label in self._live:
                with contextlib.suppress(Exception):
                    self._live.pop(label).close()


def _scalars(record: dict[str, Any]) -> dict[str, float]:
    return {
        f"{record['kind']}/{key}": float(value)
        for key, value in record.items()
        if key != "steps"
        and isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and math.isfinite(value)
    }
