"""Turns dataclasses of `option` fields into grouped command-line flags."""

import argparse
import dataclasses
import difflib
import inspect
import os
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from lrpilot.errors import UserError
from lrpilot.fields import flag_name

# As from a shell variable that is not set.
EMPTY = "{} has an empty value. Give it one, or leave it out."
_NAMES = {int: "a whole number", float: "a number"}


def _plain_type(annotation: Any) -> Any:
    """int for `int`, `int | None` and `tuple[int, ...]`."""
    while arguments := typing.get_args(annotation):
        annotation = arguments[0]
    return annotation


def _shown(default: Any) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    return " ".join(map(str, default)) if isinstance(default, tuple) else str(default)


def as_words(given: Mapping[str, Any]) -> list[str]:
    """The command line that `FlagParser.read` turns into these values."""
    words = []
    for name, value in given.items():
        flag = flag_name(name)
        if isinstance(value, bool):
            words.append(flag if value else f"--no-{flag[2:]}")
        elif isinstance(value, tuple | list | range):
            words += [flag, *map(str, value)]
        else:
            words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    return words


class FlagParser(argparse.ArgumentParser):
    """A class is a group of flags, titled by the first line of its docstring."""

    def __init__(self, description: str, *groups: Any) -> None:
        prog = os.environ.get("LRPILOT_COMMAND")
        usage = "%(prog)s [options]"
        super().__init__(prog, usage, description, allow_abbrev=False)
        self.converters: dict[str, Callable[[str], Any]] = {}
        for settings in groups:
            group = self.add_argument_group(inspect.cleandoc(settings.__doc__).splitlines()[0])
            for field in dataclasses.fields(settings):
                if "help" in field.metadata and field.name not in self.converters:
                    group.add_argument(flag_name(field.name), **self._keywords(field))

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")

    def add_positional(self, name: str, help: str) -> None:
        self.add_argument(name, help=help, metavar=name.upper())
        self.usage = f"%(prog)s {name.upper()} [options]"

    def _keywords(self, field: dataclasses.Field) -> dict[str, Any]:
        keywords, help = dict(field.metadata["argparse"]), field.metadata["help"]
        kind = self.converters[field.name] = keywords.pop("type", _plain_type(field.type))
        if "(default: " not in help and field.default is not None:
            help += f" (default: {_shown(field.default)})"
        if kind is bool:
            keywords.setdefault("action", argparse.BooleanOptionalAction)
        else:
            keywords.setdefault("metavar", {int: "N", float: "X"}.get(kind))
        return keywords | {"help": help.replace("%", "%%"), "default": argparse.SUPPRESS}

    def read(self, argv: Sequence[str] | None = None) -> tuple[dict[str, Any], list[str]]:
        """The flags that were given, and a message for each one that cannot be read."""
        parsed, unknown = self.parse_known_args(argv)
        given, problems = {}, []
        for name, value in vars(parsed).items():
            convert, is_flag = self.converters.get(name, str), name in self.converters
            if any(word == "" for word in (value if type(value) is list else [value])):
                if not is_flag:
                    self.error(f"{name.upper()} is empty. Give a path")
                problems.append(EMPTY.format(flag_name(name)))
                continue
            try:
                given[name] = tuple(map(convert, value)) if type(value) is list else convert(value)
            except ValueError:
                wanted = _NAMES.get(convert, "valid")  # type: ignore[call-overload]
                problems.append(f"{flag_name(name)} is {value!r}; it must be {wanted}.")
        for word in [word for word in unknown if word.startswith("--")] or unknown:
            close = difflib.get_close_matches(word, map(flag_name, self.converters), n=1)
            cure = f"Did you mean {close[0]}?" if close else "See --help."
            problems.append(f"{word} is not a flag. {cure}")
        return given, problems
