"""Draws the README's two pictures into docs/pictures.

python scripts/draw_pictures.py sweep           # about two minutes
python scripts/draw_pictures.py a3c [METRICS]   # trains for six minutes, unless given a run's file
"""

import argparse
import dataclasses
import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from benchmarks.recipes import language  # noqa: E402
from benchmarks.suite_runs import built  # noqa: E402
from lrpilot.commands.compare import methods  # noqa: E402
from lrpilot.commands.compare.loop import train  # noqa: E402
from lrpilot.files import read_records, write_atomically  # noqa: E402
from lrpilot.plotting import ACCENT, PALETTE, new_figure, plain_ticks, render  # noqa: E402

RATES, VALIDATIONS = (1e-3, 3e-3, 1e-2, 3e-2), 10
TRAINING = "--from-scratch --initial-lr 1e-4 --steps 60 --max-time 360 --verdict-seeds 0"


def validation_losses(task, make_method):
    """They are only recorded: no method is told them."""
    losses = []

    def recording(model):
        return dataclasses.replace(make_method(task, model), observe_validation=losses.append)

    train(task, 0, recording, VALIDATIONS)
    return losses


def sweep():
    task = built(language.transformer, "cpu")
    steps = [task.steps * (i + 1) // VALIDATIONS for i in range(VALIDATIONS)]
    figure, (panel,) = new_figure(1, 7, 3.6)
    for rate, colour in zip(RATES, PALETTE, strict=False):
        losses = validation_losses(task, functools.partial(methods.linear, rate=rate))
        panel.plot(steps, losses, color=colour, lw=1.2, label=f"AdamW at {rate:g}")
    losses = validation_losses(task, methods.pilot)
    panel.plot(steps, losses, color=ACCENT, lw=2.6, label="Pilot, untuned")
    panel.set(xlabel="optimizer step", ylabel="validation loss", title="A small language model")
    panel.legend(frameon=False)
    return figure


def a3c(metrics):
    if metrics is None:
        folder = Path(tempfile.mkdtemp())
        subprocess.run(
            [sys.executable, ROOT / "main.py", *TRAINING.split()], cwd=folder, check=True
        )
        metrics = next(folder.glob("logs/*_metrics.jsonl"))
    records = list(read_records(metrics))
    played = [(r["episodes"], r["val_loss"]) for r in records if r["kind"] == "episode"]
    tested = [(r["episodes"], r["val_loss_mean"]) for r in records if r["kind"] == "test"]
    figure, (panel,) = new_figure(1, 7, 3.6)
    panel.plot(*zip(*played, strict=True), ".", color=PALETTE[4], label="workers, exploring")
    panel.plot(*zip(*tested, strict=True), "o-", color=ACCENT, label="test process, fixed seeds")
    panel.set(xlabel="episodes trained", ylabel="ResNet18's final validation loss", yscale="log")
    panel.set_title("A controller learns from scratch, by A3C")
    panel.legend(frameon=False)
    plain_ticks(panel.yaxis)
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", choices=("sweep", "a3c"))
    parser.add_argument("metrics", nargs="?", type=Path)
    args = parser.parse_args()
    torch.set_num_threads(1)
    figure = sweep() if args.picture == "sweep" else a3c(args.metrics)
    write_atomically(ROOT / "docs/pictures" / f"{args.picture}.png", render(figure, "png"))


if __name__ == "__main__":
    main()
