"""Kills a run's processes at random moments, and checks that nothing is lost or left behind."""

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from common import ROOT, hardware

from lrpilot import checkpoint
from lrpilot.files import read_records

ENV = "CartPole-v1"
FLAGS = f"--env {ENV} --workers 2 --max-time inf --save-interval 0.2 --test-interval 0.5"
FLAGS += " --test-episodes 2 --max-restarts 1000"
CHILDREN = ("Train Agent: 0", "Train Agent: 1", "Test Agent")
COUNTS = ("episodes", "updates", "steps")
PARENT, SAVING = "parent", "parent, during a save"


def require(condition, failure):
    if not condition:
        sys.exit(f"FAILED: {failure}")


def wait_for(condition, failure, timeout=120, pause=0.05):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        require(time.monotonic() < deadline, failure)
        time.sleep(pause)
    return result


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Victim:
    def __init__(self, folder):
        self.folder, self.saved, self.best = folder, dict.fromkeys(COUNTS, 0), -float("inf")
        self.slowest_report = self.slowest_exit = 0.0
        self.launch()

    def records(self, kind):
        path = self.folder / f"{ENV}_metrics.jsonl"
        return [r for r in read_records(path) if r["kind"] == kind] if path.exists() else []

    def launch(self, *flags):
        starts, folders = len(self.records("start")), ["--save-model-dir", ".", "--log-dir", "."]
        command = [sys.executable, ROOT / "main.py", *FLAGS.split(), *folders, *flags]
        self.parent = psutil.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)
        (start,) = wait_for(lambda: self.records("start")[starts:], "the run did not start")
        require(all(start[key] >= self.saved[key] for key in COUNTS), "a resume lost counts")

    def child(self, title):
        for child in self.parent.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if " ".join(child.cmdline()).strip() == title:
                    return child
        return None

    def check_files(self):
        """Loading verifies the archive's checksums."""
        state = checkpoint.load(self.folder / f"{ENV}.dat")
        require(all(state[key] >= self.saved[key] for key in COUNTS), "the checkpoint went back")
        self.saved, best = state, self.folder / f"{ENV}.best.dat"
        if best.exists() or self.best > -float("inf"):
            score = checkpoint.load(best)["best_score"]
            require(score >= self.best, "the best checkpoint got worse")
            self.best = score

    def kill_child(self, title):
        child, events = wait_for(lambda: self.child(title), f"no {title}"), self.records("event")
        child.kill()
        killed = time.monotonic()
        (event,) = wait_for(lambda: self.records("event")[len(events) :], "a kill went unreported")
        self.slowest_report = max(self.slowest_report, time.monotonic() - killed)
        require(f"{title} failed: it was killed by SIGKILL" in event["message"], event["message"])

    def frozen_in_a_save(self):
        """The temporary file exists only between a save's first byte and its rename."""
        part = self.folder / f".{ENV}.dat.part"
        if not part.exists():
            return False
        self.parent.suspend()
        wait_for(lambda: self.parent.status() == psutil.STATUS_STOPPED, "no stop", pause=0)
        if not part.exists():
            self.parent.resume()
            return False
        return True

    def kill_parent(self):
        family = self.parent.children(recursive=True)
        self.parent.kill()
        killed = time.monotonic()
        self.parent.wait()
        wait_for(lambda: not any(map(alive, family)), "an orphan is left", timeout=10)
        self.slowest_exit = max(self.slowest_exit, time.monotonic() - killed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="a fifth are of the parent")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, began = random.Random(args.seed), time.monotonic()
    targets = [PARENT, SAVING] * (args.kills // 10)
    targets += rng.choices(CHILDREN, k=args.kills - len(targets))
    rng.shuffle(targets)
    with tempfile.TemporaryDirectory() as folder:
        run = Victim(Path(folder))
        try:
            for number, target in enumerate(targets, 1):
                time.sleep(rng.uniform(0, 2))
                if target == SAVING:
                    wait_for(run.frozen_in_a_save, "no save was caught", pause=0.0002)
                if target in CHILDREN:
                    run.kill_child(target)
                else:
                    run.kill_parent()
                run.check_files()
                print(f"{number}: {target}; {run.saved['updates']} updates saved", file=sys.stderr)
                if target not in CHILDREN:
                    run.launch("--load")
            updates = len(run.records("update"))
            wait_for(lambda: run.records("update")[updates:], "training did not go on")
            run.parent.terminate()
            require(run.parent.wait(60) == 0, "the last stop was not clean")
            run.check_files()
        finally:
            if run.parent.poll() is None:
                run.parent.kill()

    print(f"{hardware()}: {args.kills} kills in {time.monotonic() - began:.0f} s")
    for target, count in sorted(Counter(targets).items()):
        print(f"  {target}: {count}")
    print("No checkpoint lost, no count gone back, no orphan.")
    print(f"Slowest report of a killed child: {run.slowest_report:.2f} s")
    print(f"Longest that a process outlived the parent: {run.slowest_exit:.2f} s")
    print(f"At the end: {run.saved['updates']} updates, best score {run.best:g}")


if __name__ == "__main__":
    main()
