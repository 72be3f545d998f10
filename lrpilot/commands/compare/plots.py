"""The comparison's two pictures. Their axes span the contenders, and the rest may run off them."""

import math
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lrpilot.commands.compare.entrants import REFERENCE
from lrpilot.commands.compare.summary import Row
from lrpilot.commands.compare.words import printable
from lrpilot.plotting import ACCENT, PALETTE, add_legend, new_figure, plain_ticks
from lrpilot.tasks.base import BaseTask

_COLOURS = (ACCENT, *PALETTE)
_MARKERS = "osD^vPX*<>"
_DASHES = ("--", "-.", ":", (0, (6, 1, 1, 1, 1, 1)))
_REACH = 1.5  # how far beyond the contenders another method still widens an axis, in their spans
_NEIGHBOURS = 2  # rates that are drawn on each side of a sweep's chosen one


def _contends(row: Row) -> bool:
    steered = row.entrant.controller is not None and row.entrant.kind.usual
    return steered or row.entrant.method == REFERENCE


def _look(index: int, row: Row) -> dict[str, Any]:
    colour = "black" if row.entrant.method == REFERENCE else _COLOURS[index % len(_COLOURS)]
    look = {"color": colour, "marker": _MARKERS[index % len(_MARKERS)], "markersize": 5.5}
    if _contends(row):
        return look | {"linewidth": 2.0, "zorder": 3}
    return look | {"linewidth": 1.2, "linestyle": _DASHES[index % len(_DASHES)]}


def _span(core: Iterable[Any], others: Iterable[Any]) -> tuple[float, float] | None:
    """Limits that hold all of `core`, and those of `others` that are near it."""
    core, others = ([v for v in vs if v is not None and math.isfinite(v)] for vs in (core, others))
    if not (core := core or others):
        return None
    low, high = min(core), max(core)
    width = max(high - low, 0.1 * abs(low)) or 1.0
    shown = core + [v for v in others if low - _REACH * width <= v <= high + _REACH * width]
    margin = 0.12 * max(max(shown) - min(shown), width / 2)
    return min(shown) - margin, max(shown) + margin


def _label(row: Row) -> str:
    return textwrap.fill(printable(row.entrant.label), 32, max_lines=2, placeholder="...")


def _titled(figure: Figure, title: str) -> Figure:
    figure.suptitle(textwrap.fill(title, 110), parse_math=False)
    return figure


def _draw_sweeps(panel: Any, rows: list[Row]) -> None:
    """Each sweep around its chosen rate. A method without a rate is a level line."""
    others = [row.mean() for row in rows]
    for index, row in enumerate(rows):
        rates, look = list(row.sweep), _look(index, row)
        if row.rate:
            best = rates.index(row.rate)
            rates = rates[max(0, best - _NEIGHBOURS) : best + _NEIGHBOURS + 1]
            means = [row.mean(rate=rate) for rate in rates]
            panel.plot(rates, np.array(means, dtype=float), **look)
            others += means
        elif (mean := row.mean()) is not None:
            across, marked = np.linspace(0, 1, 41), (1 + index % 9, 10)
            transform = panel.get_yaxis_transform()
            panel.plot(across, [mean] * 41, transform=transform, markevery=marked, **look)
    core = [row.mean() for row in rows if _contends(row)]
    panel.set(xscale="log", xlabel="peak rate", ylim=_span(core, others))
    plain_ticks(panel.xaxis)


def _draw_standings(panel: Any, rows: list[Row], task: BaseTask) -> None:
    """Each row with its interval: against the sweep if there is one, else by itself."""
    paired = [row.against_sweep for row in rows if row.against_sweep and row.against_sweep.pairs]
    by_ratio = all(one.ratio is not None for one in paired)
    # Scores on both sides of zero give some rows a ratio and others a difference.
    relative = bool(paired) and (by_ratio or all(one.ratio is None for one in paired))
    points: list[tuple[Any, Any]] = []
    for row in rows:
        mean, one = row.mean(), row.against_sweep
        if mean is None or not relative:
            points.append((mean, row.margin and mean and (mean - row.margin, mean + row.margin)))
        elif one is None:
            points.append((float(by_ratio), None))
            panel.axvline(float(by_ratio), color="black", linewidth=0.8)
        else:
            points.append((one.ratio if by_ratio else one.difference, one.interval))
    core = [
        v
        for r, (x, ends) in zip(rows, points, strict=True)
        if _contends(r)
        for v in (x, *(ends or ()))
    ]
    low, high = _span(core, (x for x, _ in points)) or (0, 1)
    for index, (row, (x, ends)) in enumerate(zip(rows, points, strict=True)):
        look = _look(index, row)
        shown = low if x is None else min(max(x, low), high)
        panel.plot(ends or [], [index] * 2 if ends else [], **look | {"marker": None})
        if x is not None:
            panel.plot(shown, index, clip_on=False, **look | {"markersize": 8})
        if shown != x:
            text = "diverged" if x is None else f"{x:.3g}, off the chart"
            side, offset = ("right", -9) if shown == high else ("left", 9)
            panel.annotate(text, (shown, index), (offset, 4), textcoords="offset points", ha=side)
    form = "ratio to the sweep's best" if by_ratio else "difference from the sweep's best"
    better = "higher" if task.maximize else "lower"
    label = f"{form if relative else 'mean of seeds'}, with 95% intervals; {better} is better"
    panel.set(xlim=(low, high), ylim=(len(rows) - 0.4, -0.6), xlabel=label)
    panel.set_yticks(range(len(rows)), [_label(row) for row in rows], parse_math=False)


def sweep_figure(title: str, task: BaseTask, rows: list[Row]) -> Figure:
    swept = any(row.rate for row in rows)
    figure, panels = new_figure(1 + swept, 12 if swept else 8, max(4.4, 0.4 * len(rows)))
    _draw_standings(panels[0], rows, task)
    if swept:
        _draw_sweeps(panels[1], rows)
        panels[1].set_ylabel(f"test {task.objective_name}, mean of seeds", parse_math=False)
    return _titled(figure, title)


def curves_figure(title: str, rows: list[Row]) -> Figure:
    """Each method at its chosen rate, as the median of the seeds."""
    figure, (rates, losses) = new_figure(2, 12, max(4.4, 0.4 * len(rows)))
    peaks, late, finals = [], [], []
    for index, row in enumerate(rows):
        steps = row.runs[0]["steps"]
        rate, loss = (
            np.median(np.array([run[key] for run in row.runs], dtype=float), axis=0)
            for key in ("rates", "train_losses")
        )
        # A batch's loss is noisier than the methods are apart.
        parts = np.array_split(np.array([steps, loss]), min(20, len(steps)), axis=1)
        middles, loss = np.array([part.mean(axis=1) for part in parts]).T
        look, every = _look(index, row) | {"label": _label(row)}, max(1, len(steps) // 4)
        rates.plot(
            steps, np.where(rate > 0, rate, np.nan), markevery=(3 * index % every, every), **look
        )
        losses.plot(middles, loss, markevery=(index % min(5, len(loss)), 5), **look)
        peaks += [peak for peak in [rate.max()] if peak > 0]
        late += list(loss[len(loss) // 5 :]) * _contends(row)
        finals.append(loss[-1])
    rates.set(xlabel="step", ylabel="learning rate")
    if peaks:
        rates.set(yscale="log", ylim=(min(peaks) / 30, max(peaks) * 1.5))
        plain_ticks(rates.yaxis)
    losses.set(xlabel="step", ylabel="training loss", ylim=_span(late, finals))
    positive = [value for value in late if value > 0]
    if late and positive == late and max(late) > 10 * min(late):
        losses.set(
            ylim=(min(v for v in late + finals if v > 0) / 1.3, max(late) * 1.5), yscale="log"
        )
        plain_ticks(losses.yaxis)
    add_legend(figure, rates.lines)
    return _titled(figure, title)
