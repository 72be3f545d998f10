"""A run in one picture: the rates by role, the momentum, the losses and the guards."""

import math
import os
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from lrpilot.control.controller import Controller
from lrpilot.control.controls import VECTOR_ROLES
from lrpilot.control.schedule import Controls
from lrpilot.errors import UserError
from lrpilot.files import write_atomically
from lrpilot.plotting import ACCENT, plain_ticks, render
from lrpilot.watch.history import NamedRates, rows

_DECADES_SHOWN = 6  # SGD's first rate, a probe, is next to zero


class _Picture(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been used."""
        return render(self, "png")


def _draw_rates(
    panel: Any, controller: Controller, named_rates: NamedRates, taken: list[Controls]
) -> None:
    caps = {entry["step"]: entry["max_lr"] for entry in controller.history if "max_lr" in entry}
    most = controller.first_plan[2]
    curves: dict[str, list[float]] = {}
    for step, controls in enumerate(taken):
        most = caps.get(step, most)
        for name, rate in named_rates(controls, most).items():
            curves.setdefault(name, []).append(rate)
    for name, curve in curves.items():
        panel.plot(curve, label=name.replace("_", " "), ls="--" if name in VECTOR_ROLES else "-")
    if rates := [rate for curve in curves.values() for rate in curve if rate > 0]:
        lowest = min(rate for rate in rates if rate > max(rates) / 10**_DECADES_SHOWN)
        panel.set(yscale="log", ylim=(lowest / 1.5, max(rates) * 1.5))


def _draw_losses(panel: Any, events: list[dict[str, Any]], validated: list[list[float]]) -> None:
    shown, training = [], [[row["step"], row["loss"]] for row in events]
    for label, pairs in (("training", training), ("validation", validated)):
        if points := [pair for pair in pairs if pair[1] is not None and math.isfinite(pair[1])]:
            panel.plot(*zip(*points, strict=True), ".-", label=label)
            shown += [loss for _, loss in points]
    if shown and 0 < 10 * min(shown) < max(shown):
        panel.set_yscale("log")


def _draw_guards(panel: Any, events: list[dict[str, Any]]) -> None:
    fired: dict[str, list[int]] = {}
    for row in events:
        for guard in filter(None, row["guards"].split(", ")):
            fired.setdefault(guard, []).append(row["step"])
    for i, steps in enumerate(fired.values()):
        panel.plot(steps, [i] * len(steps), "v", color=ACCENT, clip_on=False)
    panel.set_yticks(range(len(fired)), list(fired))
    panel.set_ylim(-0.6, max(1, len(fired)) - 0.4)


def plot(
    controller: Controller,
    named_rates: NamedRates,
    validated: list[list[float]],
    path: str | os.PathLike | None = None,
) -> Figure:
    """The suffix of `path` is the file's format."""
    figure = _Picture(figsize=(9, 8), layout="constrained")
    events, taken = rows(controller, named_rates, validated), controller.replay()
    decays = [controls.weight_decay for controls in taken]
    heights = (4, 1.3, *[1.3] * any(decays), 3, 1.3)
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    if last := [loss for loss in controller.losses if math.isfinite(loss)]:  # no decision ended it
        events.append({"step": len(taken), "loss": fmean(last), "guards": ""})
    momenta = [controls.momentum for controls in taken]
    _draw_rates(panels[0], controller, named_rates, taken)
    if any(momenta):
        panels[1].plot(momenta, color="black")
    if any(decays):
        panels[2].plot(decays, color="black")
        panels[2].set_ylim(0, 1.15 * max(filter(None, decays)))
    _draw_losses(panels[-2], events, validated)
    _draw_guards(panels[-1], events)
    if_empty = {
        "learning rate": "No step has been taken",
        "momentum": "Left to the optimizer",
        **({"weight decay": ""} if any(decays) else {}),
        "loss": "No loss was handed over",
        "guards": "None fired",
    }
    for panel, (label, note) in zip(panels, if_empty.items(), strict=True):
        panel.set_ylabel(label)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        plain_ticks(panel.yaxis)
        if not panel.lines:
            panel.text(0.5, 0.5, note, ha="center", va="center", transform=panel.transAxes)
            panel.set_yticks([])
        elif panel.get_legend_handles_labels()[1]:
            columns = math.ceil(len(panel.lines) / 12)
            panel.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, ncols=columns)
    panels[-1].set(xlabel="optimizer step", xlim=(0, max(1, len(taken))))
    if path is not None:
        kind, known = Path(path).suffix[1:].lower(), figure.canvas.get_supported_filetypes()
        if kind not in known:
            raise UserError(f"{path} names no picture's format. End it in .png, .svg or .pdf.")
        write_atomically(Path(path), render(figure, kind))
    return figure
