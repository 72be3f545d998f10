"""What several test files share: real trainer processes, and small controllers."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import psutil
import torch

from lrpilot import checkpoint
from lrpilot.control.formulations import make_schedule
from lrpilot.control.schedule import OptimizerTraits
from lrpilot.run.progress import SharedProgress
from lrpilot.run.settings import resolve
from lrpilot.run.state import snapshot
from main import build_model, build_optimizers

ROOT = Path(__file__).parent.parent
SWEEPS = ROOT / "tests/files/sweeps.json"
TINY = {"architecture": "mlp", "max_steps": 6, "update_freq": 3, "val_size": 100}
TINY_FLAGS = "--architecture mlp --max-steps 6 --update-freq 3 --val-size 100 --test-episodes 2"


def make(env_id="LRPilot-v0", **options):
    return gymnasium.make(env_id, **{**TINY, **options})


def make_vec(count, env_id="LRPilot-v0", **options):
    return gymnasium.make_vec(env_id, count, **{**TINY, **options})


def settings(**given):
    args, problems = resolve({"workers": 1, "gpu_ids": (-1,), **given})
    assert not problems
    return args


def schedule_for(env_id, steps, decisions, level=None, controls="level", **traits):
    """`level` is a first one that the user chose."""
    given = {"env": env_id, "controls": controls, "max_steps": decisions, "initial_lr": level}
    return make_schedule(given | {"action_range": None}, OptimizerTraits(**traits), steps)


def swept(name, rates, loss_at):
    """The lowest loss of a sweep. It is stored: delete its line in SWEEPS to run it again."""
    known = json.loads(SWEEPS.read_text())
    if known.get(name, {}).get("rates") != list(rates):
        known[name] = {"rates": list(rates), "losses": [float(f"{loss_at(r):.5g}") for r in rates]}
        lines = (f"{json.dumps(key)}: {json.dumps(known[key])}" for key in sorted(known))
        SWEEPS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return min(known[name]["losses"])


def lively_checkpoint(path, env_id, **given):
    """An untrained controller whose actions depend strongly on what it observes."""
    args = settings(env=env_id, **{**TINY, **given})
    model = build_model(args)
    with torch.no_grad():
        model.actor.head.weight.mul_(60)
        if model.actor.discrete:
            model.actor.head.bias[2:] = -100  # never the action that keeps the rate
        else:
            model.actor.head.weight[1:].mul_(0.3)
    state = snapshot(args, model, build_optimizers(args, model), SharedProgress(args))
    checkpoint.save(state, path)
    return path


def python(*arguments, cwd=None, timeout=240):
    """`python ARGUMENTS` to its end, with this checkout on the path."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
        env=os.environ | {"PYTHONPATH": path},
    )


def run(command, cwd, timeout=240):
    """`command` is a script of this checkout, or `lrpilot`, and its flags."""
    script, *flags = command.split()
    program = ["-m", script] if script == "lrpilot" else [ROOT / script]
    return python(*program, *flags, cwd=cwd, timeout=timeout)


def wait_for(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_records(folder, kind):
    lines = [
        line for path in folder.glob("logs/*.jsonl") for line in path.read_text().split("\n")[:-1]
    ]
    return [record for record in map(json.loads, lines) if record["kind"] == kind]


class Trainer:
    """`python main.py FLAGS` in the background, in its own process group."""

    def __init__(self, flags, cwd, launcher=()):
        self.folder, self.output_path = cwd, cwd / "output.txt"
        with self.output_path.open("w") as output:
            command = [sys.executable, *launcher, str(ROOT / "main.py"), *flags.split()]
            self.process = psutil.Popen(
                command, cwd=cwd, stdout=output, stderr=output, start_new_session=True
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*self.process.children(recursive=True), self.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()

    @property
    def output(self):
        return self.output_path.read_text()

    def agents(self):
        found = {}
        for child in self.process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                title = " ".join(child.cmdline()).strip()
                if "Agent" in title:
                    found[title] = child
        return found

    def records(self, kind):
        return read_records(self.folder, kind)

    def wait_for_updates(self, ranks):
        def updated():
            assert self.process.poll() is None, self.output
            return {record["rank"] for record in self.records("update")} >= set(ranks)

        wait_for(updated)
