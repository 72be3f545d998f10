"""The one writer of the log, the metrics file, the loggers and the terminal."""

import contextlib
import json
import math
import time
from pathlib import Path
from typing import Any

from lrpilot.errors import UserError
from lrpilot.files import append_lines
from lrpilot.loggers import Loggers
from lrpilot.run.progress import SharedProgress
from lrpilot.run.settings import Settings
from lrpilot.terminal import StatusLine, clock


def _for_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Journal:
    """A machine that does not lead only prints. A file that cannot be written stops nothing."""

    def __init__(
        self, args: Settings, board: SharedProgress, config: dict[str, Any], writes: bool
    ) -> None:
        self.args, self.board, self.writes = args, board, writes
        self.line, self.failing = StatusLine(), set[Path]()
        self.last_test: dict[str, Any] = {}
        self.val_loss: float | None = None
        self.loggers = Loggers(
            Path(args.log_dir),
            args.name,
            config,
            tensorboard=writes and args.tensorboard_logger,
            wandb=writes and args.wandb,
            warn=lambda message: self.say(message, "yellow"),
        )

    def say(self, message: str, colour: str | None = None) -> None:
        self.line.say(message, colour)
        self._append(self.args.log_path, f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n")

    def write(self, records: list[dict[str, Any]]) -> None:
        plain = ({key: _for_json(value) for key, value in record.items()} for record in records)
        self._append(self.args.metrics_path, "".join(json.dumps(r) + "\n" for r in plain))
        for record in records:
            self.loggers.write(record)
            if record["kind"] == "event":
                self.say(record["message"], "red")
            elif record["kind"] == "episode":
                self.val_loss = record.get("val_loss")
            elif record["kind"] == "test":
                self.last_test = record
                loss = record.get("val_loss_mean")
                self.say(
                    f"Test after {record['episodes']} episodes: score {record['reward_mean']:.4g}"
                    + ("" if loss is None else f", final validation loss {loss:.4f}")
                    + (" (best so far, saved)" if record["best"] else ""),
                    "green" if record["best"] else None,
                )

    def _append(self, path: Path, text: str) -> None:
        if not (self.writes and text):
            return
        try:
            append_lines(path, text)
            self.failing.discard(path)
        except UserError as error:
            if path not in self.failing:
                self.failing.add(path)
                self.line.say(f"{error} Training goes on.", "red")

    def show_progress(self) -> None:
        board, spent = self.board, self.board.spent()
        share, seconds = board.progress, spent["seconds"]
        parts = [
            (f"{board.totals()['episodes']} episodes", "cyan"),
            (f"{3600 * spent['episodes'] / seconds:,.0f}/h", None),
            (f"{clock(seconds * (1 - share) / share)} left" if share else clock(seconds), "yellow"),
        ]
        if self.last_test and board.best_score is not None:
            score = self.last_test["reward_mean"]
            parts.append((f"test {score:.4g} (best {board.best_score:.4g})", "green"))
        if self.val_loss is not None:
            parts.append((f"final val loss {self.val_loss:.3f}", "magenta"))
        self.line.show(parts)

    def close(self) -> None:
        with contextlib.closing(self.loggers):
            self.line.clear()
