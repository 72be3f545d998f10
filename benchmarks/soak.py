"""Memory and file descriptors of every process of a long run. Other flags go to main.py.

Exits non-zero unless they are level: the last quarter of the run against the second quarter.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict

import psutil
from common import ROOT, hardware

SAMPLES = 600
# Level means at most this much growth. An episode's reset moves memory by more than a leak would.
SHARE, MEGABYTES, DESCRIPTORS = 0.05, 10, 2


def peak_megabytes(process):
    """The kernel's high-water mark sees what falls between two samples."""
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/status") as status:  # noqa: PTH123
        for line in status:
            if line.startswith("VmHWM"):
                return int(line.split()[1]) / 1024
    return process.memory_info().rss / 2**20


def watch(parent, seconds):
    """(title, pid) -> rows of (share of the run, megabytes, descriptors, peak megabytes)."""
    samples, start = defaultdict(list), time.monotonic()
    while parent.poll() is None:
        share = (time.monotonic() - start) / seconds
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                title = "parent" if process is parent else " ".join(process.cmdline()).strip()
                if title == "parent" or "Agent" in title:
                    levels = process.memory_info().rss / 2**20, process.num_fds()
                    samples[title, process.pid].append((share, *levels, peak_megabytes(process)))
        time.sleep(seconds / SAMPLES)
    return samples


def level(rows, start, end):
    window = [row[1:3] for row in rows if start <= row[0] < end]
    return [statistics.median(column) for column in zip(*window, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=30)
    args, flags = parser.parse_known_args()
    seconds = 60 * args.minutes
    with tempfile.TemporaryDirectory() as folder:
        own = ["--max-time", str(seconds), "--save-model-dir", folder, "--log-dir", folder]
        command = [sys.executable, ROOT / "main.py", *own, *flags]
        parent = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
        try:
            samples = watch(parent, seconds)
        finally:
            if parent.poll() is None:
                parent.terminate()
                parent.wait()

    print(f"{hardware()}, {args.minutes:g} minutes, main.py {' '.join(flags)}")
    print("| Process | First MB | Last MB | Peak MB | First descriptors | Last | Level |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    passed = parent.returncode == 0
    for (title, _), rows in sorted(samples.items()):
        first, last = level(rows, 0.25, 0.5), level(rows, 0.75, 1)
        if not (first and last):
            print(f"| {title} | | | | | | no: it did not last the run |")
            passed = False
            continue
        flat = last[0] <= first[0] * (1 + SHARE) + MEGABYTES and last[1] <= first[1] + DESCRIPTORS
        passed &= flat
        figures = first[0], last[0], max(row[3] for row in rows), first[1], last[1]
        cells = [title, *(f"{figure:.0f}" for figure in figures), "yes" if flat else "no"]
        print(f"| {' | '.join(cells)} |")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
