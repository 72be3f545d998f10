"""Imports the trainer's top-level files, for `lrpilot train`, `lrpilot test` and `lrpilot.fit`."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries the trainer inside the package; a checkout has it beside the package.
TRAINER_FOLDER = _PACKAGE / "_trainer" if (_PACKAGE / "_trainer").is_dir() else _PACKAGE.parent


def top_level(name: str) -> ModuleType:
    """It takes names such as `model` and `utils`, so call it only in a process of lrpilot's own."""
    sys.path.insert(0, str(TRAINER_FOLDER))
    return importlib.import_module(name)
