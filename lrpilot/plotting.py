"""Figures that need no display and leave pyplot's global state alone."""

import io
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator, LogLocator

ACCENT = "#d1495b"
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#7b5ea7", "#8d96a3", "#56b4e9", "#8c564b", "#e377c2")


def new_figure(columns: int, width: float, height: float) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(width, height), layout="constrained")
    panels = list(figure.subplots(1, columns, squeeze=False)[0])
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, panels


def add_legend(figure: Figure, lines: Sequence[Any]) -> None:
    """Names stay text, though matplotlib reads `$` as mathematics and hides a leading `_`."""
    legend = figure.legend(
        lines, [" "] * len(lines), loc="outside right center", frameon=False, handlelength=3
    )
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set(text=line.get_label(), parse_math=False)


def plain_ticks(axis: Any) -> None:
    """Labels a logarithmic axis with plain numbers, however little of a decade it spans."""
    if axis.get_scale() == "log":
        low, high = axis.get_view_interval()
        decades = LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,))
        locator = AutoLocator() if high < 5 * low else decades
        axis.set(major_locator=locator, major_formatter="{x:g}", minor_formatter="")


def render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=110)
    return buffer.getvalue()
