"""`lrpilot.fit`: the trainer, called from Python.

The run has a process of its own. So it may take signals, start processes and import a `model` or a
`utils`, and the caller, which only draws the progress, needs no `__main__` guard.
"""

import dataclasses
import difflib
import inspect
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import cloudpickle
from tqdm import tqdm

from lrpilot.errors import UserError, refuse
from lrpilot.files import read_records
from lrpilot.flags import EMPTY, FlagParser, as_words
from lrpilot.launch import TRAINER_FOLDER, top_level
from lrpilot.run.inheritance import FROM_PYTHON
from lrpilot.run.settings import GROUPS, Settings
from lrpilot.tasks.options import as_tuple
from lrpilot.terminal import StatusLine, is_terminal

_FIELDS = {f.name: f for f in dataclasses.fields(Settings)}
_SWITCHES = {name for name, f in _FIELDS.items() if "action" in f.metadata["argparse"]}
_START = "import sys; sys.path[:] = sys.argv[2:]; import lrpilot.fitting as f; f.serve()"
_LAUNCHERS = ("WORLD_SIZE", "TORCHELASTIC_RUN_ID", "LRPILOT_COMMAND")  # the caller's, not the run's


@dataclass(frozen=True)
class FitResult:
    """
    Attributes:
        checkpoint: the file to give to `PilotLR`. None if the budget ended before any update.
        verdict: its "outcome" is "better", "worse" or "unclear", against the controller that the
            run started from, and its "message" says so with the figures. None if there was none.
        metrics: this call's records, as in the metrics file. `pandas.DataFrame` reads them.
    """

    checkpoint: Path | None
    verdict: dict[str, Any] | None
    metrics: list[dict[str, Any]] = field(repr=False)

    def __repr__(self) -> str:
        outcome = self.verdict and self.verdict["outcome"]
        return (
            f"FitResult(checkpoint={self.checkpoint and str(self.checkpoint)!r}, "
            f"verdict={outcome!r}, metrics=<{len(self.metrics)} records>)"
        )


def fit(task: Any = None, *, target: Any = None, **settings: Any) -> FitResult:
    """Train a controller, as `lrpilot train` does.

    Args:
        task: a `Task`, a function that returns one, or "module:function"; or a list of them, of
            which each episode draws one. Without it, the settings say what to train, as
            `dataset=` and `architecture=` do.
        target: the one task that you really want, in any of those forms. It is never trained on,
            and the verdict is played on it.
        settings: the flags of `lrpilot train --help`, such as `max_episodes=96` or `load=True`.

    Raises:
        ValueError: for bad settings or a bad task, before anything is changed.
        RuntimeError: if the run fails later. What it had learned is saved.
        KeyboardInterrupt: once the run is saved. With `max_time=math.inf`, Ctrl-C is the way to
            end the training, and the call returns.
    """
    try:
        with tempfile.TemporaryDirectory(prefix="lrpilot-") as folder:
            given, tasks = _read(settings), as_tuple(task)

            def pack(one: Any) -> _PackedTask | str:
                """The same object is packed alike, so that a target among the tasks is noticed."""
                index = next((i for i, other in enumerate(tasks) if other is one), None)
                name = "your task" if len(tasks) == 1 else f"task {(index or 0) + 1}"
                return _packed(
                    one, Path(folder, str(index)), "your target" if index is None else name
                )

            named = {"task": tasks, "target": (target,)}
            refuse([EMPTY.format(name) for name in named if "" in named[name]])
            if task is not None:
                given["task"] = tuple(map(pack, tasks))
            if isinstance(target, list | tuple):
                raise UserError("target is a list. Give the one task that you really want.")
            if target is not None:
                given["target"] = pack(target)
            outcome = _follow(given)
    except UserError as error:
        raise UserError(_in_keywords(str(error))) from None
    if outcome["interrupted"]:
        raise KeyboardInterrupt
    if outcome["failure"]:
        raise RuntimeError(_in_keywords(outcome["failure"]))
    records = read_records(outcome["metrics"]) if outcome["metrics"].exists() else []
    first = max((i for i, record in enumerate(records) if record["kind"] == "start"), default=0)
    checkpoint = outcome["checkpoint"] and outcome["checkpoint"].absolute()
    return FitResult(checkpoint, outcome["verdict"], records[first:])


def _read(settings: dict[str, Any]) -> dict[str, Any]:
    """By way of the command line, so that both accept the same."""
    if isinstance(pairs := settings.get("env_kwargs"), dict):
        settings["env_kwargs"] = [f"{key}={value!r}" for key, value in pairs.items()] or None
    wanted, problems = {}, []
    for name, value in settings.items():
        if name not in _FIELDS:
            close = difflib.get_close_matches(name, _FIELDS, n=1)
            cure = f"Did you mean {close[0]}?" if close else "See --help."
            problems.append(f"{name} is not a setting. {cure}")
        elif value is None or (name in _SWITCHES and value is False):
            continue
        elif isinstance(value, bool) or _FIELDS[name].type not in (bool, bool | None):
            wanted[name] = value
        else:
            problems.append(f"{name} is {value!r}; it must be True or False.")
    given, unread = FlagParser("", *GROUPS).read(as_words(wanted))
    refuse(problems + unread)
    return given


def _in_keywords(message: str) -> str:
    """The trainer speaks of flags. The commands that it offers, which are indented, keep theirs."""

    def keyword(flag: re.Match) -> str:
        name = flag[1].replace("-", "_")
        return "`lrpilot train --help`" if name == "help" else name + "=True" * (name in _SWITCHES)

    return "\n".join(
        line if re.match(r"  \w", line) else re.sub(r"(?<![\w-])--([a-z][\w-]*)", keyword, line)
        for line in message.split("\n")
    )


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ == "_MultiProcessingDataLoaderIter":
            return type(None), ()  # a DataLoader's persistent workers stay with the caller
        return super().reducer_override(value)


@dataclass(frozen=True)
class _PackedTask:
    """A function that returns the user's task, in any of the run's processes."""

    name: str
    file: Path
    import_path: tuple[str, ...]

    @property
    def __name__(self) -> str:
        return self.name

    def __str__(self) -> str:
        return self.name + FROM_PYTHON

    def __call__(self, device: Any) -> Any:
        from lrpilot.tasks.user_code import TRAINER_MODULES

        # The task may refer to a `model` or a `utils` of the user's own.
        sys.path[:] = self.import_path
        for name in TRAINER_MODULES:
            if getattr(sys.modules.get(name), "__file__", "") == str(TRAINER_FOLDER / f"{name}.py"):
                del sys.modules[name]
        task = pickle.loads(self.file.read_bytes())
        if not callable(task):
            return task
        return task(device) if inspect.signature(task).parameters else task()


def _import_path() -> tuple[str, ...]:
    return tuple(str(Path(entry).absolute()) for entry in sys.path)


def _packed(task: Any, file: Path, unnamed: str) -> _PackedTask | str:
    if isinstance(task, str):
        return task
    try:
        with file.open("wb") as stream:
            _Pickler(stream).dump(task)
    except (pickle.PicklingError, TypeError, RuntimeError, AttributeError) as error:
        raise UserError(
            f"The task cannot be copied to the workers: {error}. Give a function that makes that "
            "object, and returns the Task."
        ) from error
    name = getattr(task, "name", None) or getattr(task, "__name__", "<lambda>")
    return _PackedTask(unnamed if name == "<lambda>" else name, file, _import_path())


class _Bar(tqdm):
    """tqdm's own monitor is a thread that stays, and its own lock fixes the start method."""

    monitor_interval = 0
    _lock = threading.RLock()


class _BarLine(StatusLine):
    """For a terminal or a notebook."""

    def __init__(self) -> None:
        form = "{percentage:3.0f}%|{bar:20}| {desc}"
        self.bar = _Bar(total=1, bar_format=form, leave=False, miniters=0, mininterval=0.5)

    def clear(self) -> None:
        self.bar.close()

    def say(self, message: str, colour: str | None = None) -> None:
        self.bar.write(message)

    def show(self, parts: Sequence[tuple[str, str | None]], share: float | None = None) -> None:
        self.bar.set_description_str(" | ".join(text for text, _ in parts), refresh=False)
        # The share is an estimate: it can fall back, be unknown, or run out before the work does.
        self.bar.update(min(share or self.bar.n, 0.99) - self.bar.n)


def _status_line() -> StatusLine:
    """A bar would fill a redirected log with its redrawings."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return _BarLine() if in_notebook or is_terminal(sys.stderr) else StatusLine()


def _follow(given: dict[str, Any]) -> dict[str, Any]:
    """Start the run, and show what it sends until it ends."""
    ours, theirs = Pipe()
    path = [*_import_path(), str(Path(__file__).parents[1])]  # an import hook may have found us
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", _START, str(theirs.fileno()), *path],
            stdin=subprocess.DEVNULL,
            env={name: value for name, value in os.environ.items() if name not in _LAUNCHERS},
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # so that Ctrl-C always comes by way of this process
        )
    line, interrupted = _status_line(), False
    try:
        with ours:
            ours.send(given)
            while True:
                try:
                    if (outcome := _show_next(ours, line)) is not None:
                        return outcome
                except KeyboardInterrupt:
                    interrupted = True
                    process.send_signal(signal.SIGINT)
    except (EOFError, ConnectionError):
        if interrupted:
            raise KeyboardInterrupt from None
        raise RuntimeError(
            f"The trainer's process ended with status {process.wait()}. `load=True` goes on from "
            "its last save."
        ) from None
    finally:
        line.clear()
        process.wait()  # with the pipe closed, a run that is still going stops and saves


def _show_next(pipe: Connection, line: StatusLine) -> dict[str, Any] | None:
    pipe.poll(None)  # where Ctrl-C finds this process, and not in the middle of a message
    kind, content = pipe.recv()
    if kind == "raise":
        raise content
    if kind == "say":
        line.say(_in_keywords(content))
    elif kind == "show":
        line.show(*content)
    return content if kind == "end" else None


class _Relay(StatusLine):
    """In the run's process: what the terminal would show goes to the caller."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe, self.live = pipe, False

    def send(self, kind: str, content: Any) -> None:
        if not self.pipe.closed:
            try:
                self.pipe.send((kind, content))
            except OSError:  # the caller has gone
                self.pipe.close()
                signal.raise_signal(signal.SIGTERM)

    def say(self, message: str, colour: str | None = None) -> None:
        self.send("say", message)

    def show(self, parts: Sequence[tuple[str, str | None]], share: float | None = None) -> None:
        self.send("show", (parts, share))


def serve() -> None:
    """The run's process."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the caller may have ignored it
    relay = _Relay(Connection(int(sys.argv[1])))
    os.set_inheritable(relay.pipe.fileno(), False)
    del sys.argv[1:]
    given = relay.pipe.recv()
    try:
        outcome = top_level("main").launch(given, [], relay)
    except UserError as error:
        relay.send("raise", UserError(str(error)))
    except KeyboardInterrupt:
        relay.send("raise", KeyboardInterrupt())
    else:
        relay.send("end", outcome._asdict())
