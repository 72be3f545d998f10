"""The comparison's two pictures."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lrpilot.commands.compare.settings import UNTUNED
from lrpilot.commands.compare.summary import by_method_and_rate, mean_loss
from lrpilot.plotting import ACCENT, PALETTE, new_figure, plain_ticks

Records = Sequence[dict[str, Any]]


def _styles(rows: Records) -> dict[str, dict[str, Any]]:
    colours, styles = itertools.cycle(PALETTE), {}
    dashes = {"pilot": "-", "untrained": ":", "replay": "--"}
    for row in rows:
        method = row["method"]
        style = (
            {"color": ACCENT, "linestyle": dashes[method]}
            if method in dashes
            else {"color": next(colours)}
        )
        label = row["label"].partition(", built")[0]
        styles[method] = style | {"label": label, "linewidth": 2.6 if method == "pilot" else 1.3}
    return styles


def _finish(figure: Figure, panel: Any, title: str) -> Figure:
    figure.suptitle(title, parse_math=False)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def sweep_figure(title: str, runs: Records, rows: Records) -> Figure:
    """Every sweep against its rate. A method without a rate is a level line."""
    figure, (panel,) = new_figure(1, 9, 4.4)
    cells = by_method_and_rate(runs)
    for method, style in _styles(rows).items():
        losses = {rate: mean_loss(cell, "test_loss") for rate, cell in cells[method].items()}
        losses = {rate: loss if math.isfinite(loss) else math.nan for rate, loss in losses.items()}
        if method in UNTUNED:
            panel.axhline(next(iter(losses.values())), **style)
        else:
            panel.plot(list(losses), list(losses.values()), marker="o", markersize=3.5, **style)
    panel.set(xscale="log", xlabel="peak rate", ylabel="final test loss, mean of seeds")
    if finite := [row["test_loss"] for row in rows if row["test_loss"]]:
        top = min(panel.get_ylim()[1], max(1.6 * min(finite), 1.05 * max(finite)))
        if min(finite) > 0:
            panel.set_ylim(0.96 * min(finite), top)
    return _finish(figure, panel, title)


def curves_figure(title: str, runs: Records, rows: Records) -> Figure:
    """Each method at its chosen rate, as the geometric mean of the seeds."""
    figure, panels = new_figure(2, 11.5, 4.2)
    cells, chosen = by_method_and_rate(runs), {row["method"]: row["rate"] for row in rows}
    for method, style in reversed(_styles(rows).items()):
        cell = cells[method][chosen[method]]
        for panel, key in zip(panels, ("rates", "train_losses"), strict=True):
            values = np.array([run[key] for run in cell], dtype=float).clip(min=1e-12)
            panel.plot(cell[0]["steps"], np.exp(np.log(values).mean(axis=0)), **style)
    panels[0].set(xlabel="step", ylabel="learning rate", yscale="log")
    low, high = panels[0].get_ylim()
    panels[0].set_ylim(max(low, high / 1e4), high)
    panels[1].set(xlabel="step", ylabel="training loss", yscale="log")
    plain_ticks(panels[1].yaxis)
    return _finish(figure, panels[0], title)
