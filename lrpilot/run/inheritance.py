"""The settings that a checkpoint passes on to a resumed run or a test.

A stored file never chooses code to run, and never reaches the network: the user names those.
"""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lrpilot.data import NAMED_DATASETS
from lrpilot.envs.options import ENV_KEYWORDS
from lrpilot.errors import refuse
from lrpilot.files import read_records, write_atomically
from lrpilot.run.options import Learning
from lrpilot.run.presets import HELD, preset_for
from lrpilot.run.records import ELSEWHERE, OTHER_KEYWORDS, is_recorded, shareable, short_path
from lrpilot.run.settings import Settings
from lrpilot.tasks.options import CLASSIFIER_OPTIONS, as_tuple

FROM_PYTHON = " (given to lrpilot.fit)"  # ends the stored name of a task that no file holds
_INHERITED = {"env", *OTHER_KEYWORDS, *ENV_KEYWORDS, *vars(Learning())} - {"download"}
# Stored settings that a given flag would lose to, or that were only defaults of what it changes.
_DISPLACED = {
    **dict.fromkeys(CLASSIFIER_OPTIONS, ("family",)),
    "dataset": ("family", "task", "label_column", "encoding", "columns", "drop_columns"),
    "architecture": ("family", "task", "width", "stand_in_widths"),
    "family": ("task", "steps", "steps_range", "stand_in_widths"),
    "task": ("family", "steps", "steps_range", "stand_in_widths"),
    "stand_in_widths": ("family", "task"),
    "update_freq": ("family", "steps"),
    "num_envs": ("group_size",),
    "num_steps": ("group_size",),
    "env": ("controls", "task", "env_kwargs"),
}


def inherited(
    state: dict[str, Any], given: dict[str, Any], source: Path | None = None
) -> dict[str, Any]:
    """`source` is the checkpoint's file."""
    earlier = state["settings"]
    stored = {key: earlier[key] for key in earlier if key in _INHERITED}
    if source is not None:
        stored |= _places(source, stored)
    for key, value in given.items():
        if not _same(value, shareable(earlier).get(key)):
            for displaced in _DISPLACED.get(key, ()):
                stored.pop(displaced, None)
    if "steps" in given and not (stored | given).get("stand_in_widths"):
        stored.pop("steps_range", None)  # with stand-ins, `steps` are the target's
    preset = preset_for(stored | given)
    had_fresh_noise = earlier.get("noise") == "fresh"  # format 3 allowed it with all controls
    if preset != preset_for(earlier) or (preset == HELD and had_fresh_noise):
        stored = {key: value for key, value in stored.items() if key not in vars(preset)}
    applying = shareable(stored | given)
    stored = {key: value for key, value in stored.items() if key in applying}
    left = {key: value for key, value in stored.items() if key not in given}
    problems = [_ask_for(key, value) for key, value in to_be_named(left).items()]
    if str(left.get("dataset")).startswith(ELSEWHERE):
        problems.append(f"The checkpoint was trained on {left['dataset']}. Add --dataset PATH.")
    refuse(problems)
    return stored


def to_be_named(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the settings that can choose code, and so are never inherited."""
    named = {key: settings[key] for key in ("env", "architecture") if ":" in str(settings.get(key))}
    if settings.get("task"):
        named["task"] = settings["task"]
    if not all(is_recorded(str(pair)) for pair in settings.get("env_kwargs") or ()):
        named["env_kwargs"] = settings["env_kwargs"]
    return named


def _ask_for(key: str, value: Any) -> str:
    if key == "env_kwargs":
        keys = shlex.join(f"{str(pair).partition('=')[0]}=..." for pair in value)
        return f"A checkpoint passes on no keyword that is text or secret. Add --env-kwargs {keys}"
    names = [str(name) for name in as_tuple(value)]
    if any(name.endswith(FROM_PYTHON) for name in names):
        return f"The checkpoint was trained on {value!r}. Add --task FILE:FUNCTION that returns it."
    whole = ", with its whole path" * any(name.startswith(ELSEWHERE) for name in names)
    modules = ", ".join(dict.fromkeys(repr(name.rpartition(":")[0]) for name in names))
    return (
        f"The checkpoint asks to import {modules}, and only you can name code to run. If you "
        f"trust it, add --{key} {shlex.join(names)}{whole}"
    )


def _same(given: Any, stored: Any) -> bool:
    if isinstance(stored, str | tuple):
        return [short_path(str(one)) for one in as_tuple(given)] == [*map(str, as_tuple(stored))]
    return given == stored


def _places_file(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{checkpoint.stem.removesuffix('.best')}.paths")


def keep_places(args: Settings) -> None:
    """A checkpoint holds no absolute path, so a file beside it says where the data is."""
    paths = [path for path in (args.dataset, args.data_dir) if path and path not in NAMED_DATASETS]
    if places := {short_path(path): str(Path(path).resolve()) for path in paths}:
        write_atomically(_places_file(args.latest_path), json.dumps(places).encode())


def _places(checkpoint: Path, stored: dict[str, Any]) -> dict[str, str]:
    file = _places_file(checkpoint)
    places = (read_records(file) or [{}])[0] if file.exists() else {}
    found = {key: places.get(str(stored.get(key))) for key in ("dataset", "data_dir")}
    return {key: path for key, path in found.items() if path and Path(path).exists()}
