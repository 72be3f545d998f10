"""The `lrpilot` command."""

import importlib
import os
import runpy
import sys
from pathlib import Path

from lrpilot import __version__
from lrpilot.errors import UserError, exit_on_user_error

_SCRIPTS = {"train": "main.py", "test": "test.py"}
_MODULES = {
    "compare": "lrpilot.commands.compare.command",
    "report": "lrpilot.commands.report",
    "export": "lrpilot.commands.export",
}
_USAGE = """usage: lrpilot COMMAND [options]

  train    train a controller
  test     evaluate a checkpoint
  compare  run a controller beside swept schedules
  report   draw a training run as one HTML page
  export   write one run's rates as a static schedule

`lrpilot COMMAND --help` lists a command's options."""


def _run_script(name: str) -> None:
    """A wheel carries the trainer inside the package; a checkout has it beside the package."""
    package = Path(__file__).parent
    folder = package / "_trainer" if (package / "_trainer").is_dir() else package.parent
    sys.path.insert(0, str(folder))
    runpy.run_path(str(folder / name), run_name="__main__")


def _dispatch() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    os.environ["LRPILOT_COMMAND"] = f"lrpilot {command}"
    if command in _SCRIPTS:
        _run_script(_SCRIPTS[command])
    elif command in _MODULES:
        importlib.import_module(_MODULES[command]).main()
    elif command in ("-h", "--help", "--version"):
        print(f"lrpilot {__version__}" if command == "--version" else _USAGE)
    else:
        raise UserError(f"{command!r} is not a command.\n\n{_USAGE}")


def main() -> None:
    exit_on_user_error(_dispatch)
