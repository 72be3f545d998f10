import shlex
import sys

import pytest

from lrpilot import cli


@pytest.fixture
def lrpilot(monkeypatch, tmp_path, capsys):
    """Runs a command in this process, in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LRPILOT_COMMAND", "")
    monkeypatch.setattr(sys, "path", list(sys.path))

    def call(command, fails=False):
        monkeypatch.setattr(sys, "argv", ["lrpilot", *shlex.split(command)])
        if not fails:
            cli.main()
            return capsys.readouterr().out
        with pytest.raises(SystemExit, match="2"):
            cli.main()
        return capsys.readouterr().err

    return call


@pytest.fixture
def job(tmp_path):
    """Writes a file whose `mine` is the small regression with some parts changed."""

    def write(parts, name="job.py"):
        (tmp_path / name).write_text(
            "import json, pathlib, torch, own_tasks\n"
            f"def mine():\n    return own_tasks.changed({parts})\n"
        )
        return f"--task {name}:mine"

    return write
