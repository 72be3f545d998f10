"""Runs the commands that a run prints under "Next"."""

import os
import shlex
import shutil
import subprocess
import sys


def follow(output, step, folder, more=""):
    (line,) = [line for line in output.splitlines() if line.startswith(f"  {step} ")]
    words, variables = shlex.split(f"{line} {more}")[1:], dict(os.environ)
    if words[0] == "env":
        variables.update([words[1].split("=", 1)])
        words = words[2:]
    # Only a launch under this very name is a warm one.
    words[0] = sys.executable if shutil.which(words[0]) == sys.executable else words[0]
    result = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result
