"""Dataclass fields that carry their own help and bounds, and so serve as flags too."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

Check = tuple[Callable[[Any], bool], str]


def _whole(value: Any) -> bool:
    return hasattr(value, "__index__")


POSITIVE: Check = (lambda value: 0 < value < math.inf, "a number above 0")
NOT_NEGATIVE: Check = (lambda value: 0 <= value < math.inf, "0 or more")
FRACTION: Check = (lambda value: 0 <= value <= 1, "between 0 and 1")
COUNT: Check = (lambda value: _whole(value) and value >= 1, "a whole number from 1 up")
WHOLE: Check = (lambda value: _whole(value) and 0 <= value < 2**63, "a whole number from 0 up")
SECONDS: Check = (lambda value: value > 0, "a number of seconds above 0")


def up_to(most: int) -> Check:
    return (lambda value: _whole(value) and 1 <= value <= most, f"a whole number from 1 to {most}")


def option(default: Any, help: str, check: Check | None = None, **argparse_extra: Any) -> Any:
    """`choices` is checked here, not by argparse, so that all bad values are reported at once."""
    if choices := argparse_extra.pop("choices", None):
        check = (lambda value: value in choices, "one of " + ", ".join(choices))
        argparse_extra["metavar"] = "{" + ",".join(choices) + "}"
    metadata = {"help": help, "check": check, "argparse": argparse_extra}
    return dataclasses.field(default=default, metadata=metadata)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def failed_checks(settings: Any, spell: Callable[[str], str] = flag_name) -> dict[str, str]:
    """A message for each field that fails its check. None passes where it is the default."""
    messages = {}
    for field in dataclasses.fields(settings):
        value, check = getattr(settings, field.name), field.metadata.get("check")
        if check is None or (value is None and field.default is None):
            continue
        try:
            good = check[0](value)
        except TypeError:
            good = False
        if not good:
            messages[field.name] = f"{spell(field.name)} is {value!r}; it must be {check[1]}."
    return messages


def bad_values(settings: Any, spell: Callable[[str], str] = flag_name) -> list[str]:
    return list(failed_checks(settings, spell).values())


def take(kind: Any, given: dict[str, Any]) -> Any:
    """Build the dataclass `kind` from those of the given values that are its fields."""
    return kind(**{f.name: given[f.name] for f in dataclasses.fields(kind) if f.name in given})
