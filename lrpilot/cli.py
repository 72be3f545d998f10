"""The `lrpilot` command."""

import importlib
import os
import sys

from lrpilot import __version__
from lrpilot.errors import UserError, exit_on_user_error
from lrpilot.launch import top_level

_SCRIPTS = {"train": "main", "test": "test"}
_MODULES = {
    "compare": "lrpilot.commands.compare.command",
    "report": "lrpilot.commands.report",
    "export": "lrpilot.commands.export",
}
_USAGE = """usage: lrpilot COMMAND [options]

  train    train a controller
  test     evaluate a checkpoint
  compare  set controllers beside the shipped one and a sweep
  report   draw a training run as one HTML page
  export   write one run's rates as a static schedule

`lrpilot COMMAND --help` lists a command's options."""


def _dispatch() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    os.environ["LRPILOT_COMMAND"] = f"lrpilot {command}"
    if command in _SCRIPTS:
        sys.exit(top_level(_SCRIPTS[command]).main())
    elif command in _MODULES:
        importlib.import_module(_MODULES[command]).main()
    elif command in ("-h", "--help", "--version"):
        print(f"lrpilot {__version__}" if command == "--version" else _USAGE)
    else:
        raise UserError(f"{command!r} is not a command.\n\n{_USAGE}")


def main() -> None:
    exit_on_user_error(_dispatch)
