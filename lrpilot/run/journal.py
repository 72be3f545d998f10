"""The one writer of the log, the metrics file, the loggers and the terminal."""

import json
import math
import time
from pathlib import Path
from typing import Any

from lrpilot.envs import PILOT
from lrpilot.errors import UserError
from lrpilot.files import append_lines
from lrpilot.loggers import Loggers
from lrpilot.run.plan import Plan
from lrpilot.run.progress import SharedProgress
from lrpilot.run.records import scrubbed, shareable
from lrpilot.terminal import StatusLine, clock

DIVERGING = "Look for NaN in the model, its loss and its data, or give a lower --initial-lr."


def score_in_words(env: str, objective: str) -> str:
    if env != PILOT:
        return (
            "The score is an episode's total reward, averaged over fixed seeds. Higher is better."
        )
    halved = ", and 0.69 is a loss that halves" * (objective == "loss")
    return (
        f"The score is how far the validation {objective} improves in a run, averaged over fixed "
        f"seeds. Higher is better{halved}."
    )


class Journal:
    """A machine that does not lead only prints. A file that cannot be written stops nothing."""

    def __init__(
        self, plan: Plan, progress: SharedProgress, line: StatusLine, writes: bool
    ) -> None:
        self.args = args = plan.args
        self.progress, self.objective, self.writes = progress, plan.objective, writes
        self.line, self.failing = line, set[Path]()
        self.last_test: dict[str, Any] = {}
        self.last_objective: float | None = None
        self.episodes = self.diverged = 0  # of this command
        self.saved_best = False
        self.loggers = Loggers(
            Path(args.log_dir),
            args.name,
            shareable(vars(args)),
            tensorboard=writes and args.tensorboard_logger,
            wandb=writes and args.wandb,
            warn=lambda message: self.say(message, "yellow"),
        )

    def say(self, message: str, colour: str | None = None) -> None:
        self.line.say(message, colour)
        entry = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {self._recorded(message)}\n"
        self._append(self.args.log_path, entry)

    def _recorded(self, value: Any) -> Any:
        """Fit for JSON, and for sharing."""
        if isinstance(value, list):
            return list(map(self._recorded, value))
        if isinstance(value, dict):
            return {key: self._recorded(item) for key, item in value.items()}
        if isinstance(value, str):
            return scrubbed(value, self.args.env_kwargs or ())
        return None if isinstance(value, float) and not math.isfinite(value) else value

    def record(self, kind: str, **values: Any) -> None:
        self.write([self.progress.stamp(kind, values)])

    def write(self, records: list[dict[str, Any]]) -> None:
        lines = (json.dumps(self._recorded(record)) + "\n" for record in records)
        self._append(self.args.metrics_path, "".join(lines))
        for record in records:
            self.loggers.write(record)
            if record["kind"] == "event":
                self.say(record["message"], "red")
            elif record["kind"] == "episode":
                self._note_episode(record)
            elif record["kind"] == "verdict":
                self.say(record["message"], "green" if record["outcome"] == "better" else "yellow")
            elif record["kind"] == "test":
                if not self.last_test:
                    self.say(score_in_words(self.args.env, self.objective))
                self.last_test, self.saved_best = record, self.saved_best or record["best"]
                loss, diverged = record.get("objective_mean"), record.get("diverged_mean")
                self.say(
                    f"Test after {record['episodes']} episodes: score {record['reward_mean']:.4g}"
                    + ("" if loss is None else f", final validation {self.objective} {loss:.4g}")
                    * (diverged != 1)
                    + (f", {diverged:.0%} diverged" if diverged else "")
                    + (" (best so far, saved)" if record["best"] else ""),
                    "green" if record["best"] else None,
                )

    def _note_episode(self, record: dict[str, Any]) -> None:
        self.episodes += 1
        if not record.get("diverged"):
            self.last_objective = record.get("objective")
            return
        self.diverged = count = self.diverged + 1
        if count > 1 and count.bit_count() == 1 and 4 * count > self.episodes:
            self.say(f"{count} of {self.episodes} episodes diverged. {DIVERGING}", "red")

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

    def show_progress(self, stage: str | None = None, left: float | None = None) -> None:
        """`stage` names what follows the training. `left` counts to the command's end."""
        progress, spent, totals = self.progress, self.progress.spent(), self.progress.totals()
        seconds, under_way = spent["seconds"], progress.under_way[:-1].mean()
        count = f"{totals['episodes']} episodes"
        count += f", {under_way:.0%} of the next" if under_way else ""
        when = f"{clock(seconds)} so far" if left is None else f"{clock(max(left, 1))} left"
        parts = [(stage or count, "cyan"), (when, "yellow"), (f"{totals['updates']} updates", None)]
        if not stage:
            parts.append((f"{3600 * spent['episodes'] / seconds:,.0f} episodes/h", None))
        if self.last_test and progress.best_score is not None:
            score = self.last_test["reward_mean"]
            parts.append((f"test score {score:.4g} (best {progress.best_score:.4g})", "green"))
        if self.last_objective is not None:
            parts.append((f"val {self.objective} {self.last_objective:.4g}", "magenta"))
        self.line.show(parts, None if left is None else seconds / (seconds + left))

    def close(self) -> None:
        self.line.clear()
        self.loggers.close()
