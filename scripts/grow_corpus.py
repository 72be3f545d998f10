"""Add tasks of the family to the corpus. Stop it at any time: the same command goes on."""

import functools
import itertools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from lrpilot import checkpoint
from lrpilot.errors import exit_on_user_error, refuse
from lrpilot.fields import COUNT, WHOLE, bad_values, option, take
from lrpilot.flags import FlagParser
from lrpilot.run.jobs import Store
from lrpilot.run.machine import cores
from lrpilot.tasks.family.draw import PRETRAINED_EVERY, UNUSUAL_EVERY, draw_task, is_toy, with_pilot
from scripts.corpus import files
from scripts.corpus.sweep import runs_of

# Seeds below these are kept for reports on the family.
FIRST_SEEDS = {"pilot": 100_000, "scheduler": 200_000}
_FINE_TUNINGS_FROM, _TOYS_FROM, _UNUSUAL_FROM = 25_000, 50_000, 75_000


@dataclass(frozen=True, kw_only=True)
class Growth:
    """The corpus"""

    of: str = option("pilot", "runs of Pilot, or of PilotLR", choices=files.NAMES)
    tasks: int = option(300, "that the file should hold; one takes about 20 s of a core", COUNT)
    toys: int = option(80, "further ones of toy networks, which often start on a plateau", WHOLE)
    unusual: int = option(0, "further ones that need a very low or very high rate", WHOLE)
    fine_tunings: int = option(0, "further ones of real networks; they need --download", WHOLE)
    folder: str = option(str(files.FOLDER), "of the files (default: scripts/corpus)")
    workers: int = option(cores(), "processes", COUNT)
    download: bool = option(
        False, "let some tasks fine-tune real networks, from huggingface.co", action="store_true"
    )


def _record(seed: int, pilot: bool, download: bool) -> dict[str, Any]:
    torch.set_flush_denormal(True)
    task = draw_task(seed, download=download)
    task = with_pilot(task) if pilot else task
    actor = checkpoint.actor_of(checkpoint.load(checkpoint.shipped_for("all", pilot)))
    return files.packed(files.Task(seed, task.title, runs_of(task, seed, actor)))


def _multiples(every: int, least: int, count: int) -> range:
    first = least + -least % every
    return range(first, first + count * every, every)


def main() -> None:
    given, problems = FlagParser(__doc__, Growth).read()
    own = take(Growth, given)
    problems += ["--fine-tunings needs --download."] * bool(own.fine_tunings and not own.download)
    refuse(problems + bad_values(own))
    first, path = FIRST_SEEDS[own.of], Path(own.folder, f"{own.of}.jsonl")
    toys = (seed for seed in itertools.count(first + _TOYS_FROM) if is_toy(seed))
    small = [*itertools.islice(toys, own.toys)]
    small += _multiples(UNUSUAL_EVERY, first + _UNUSUAL_FROM, own.unusual)
    real = _multiples(PRETRAINED_EVERY, first + _FINE_TUNINGS_FROM, own.fine_tunings)
    jobs: Any = {
        str(s): functools.partial(_record, s, own.of == "pilot", own.download and s not in small)
        for s in (*range(first, first + own.tasks), *real, *small)
    }
    (store := Store(path)).fill(jobs, own.workers, "tasks")
    print(f"{path} holds {len(store.results)} tasks.")


if __name__ == "__main__":
    exit_on_user_error(main)
