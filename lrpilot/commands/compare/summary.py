"""From runs to rows: rates are chosen on validation data, and results reported on test data."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lrpilot.commands.compare.settings import CONTROLLERS, UNTUNED
from lrpilot.intervals import mean_and_margin, paired_ratio

LABELS = {
    "pilot": "PilotLR",
    "untrained": "Untrained controller",
    "replay": "Another task's actions",
    "default": "Untuned default",
    "linear": "Warm-up and linear decay",
    "cosine": "Cosine",
    "onecycle": "OneCycle",
    "schedule-free": "Schedule-Free",
    "prodigy": "Prodigy",
}


def mean_loss(runs: Sequence[dict[str, Any]], key: str) -> float:
    return statistics.fmean(math.inf if run[key] is None else run[key] for run in runs)


def by_method_and_rate(runs: Sequence[dict[str, Any]]) -> dict[str, dict[float, list[dict]]]:
    """The runs of a cell are in the order of their seeds, which pairs them."""
    cells: dict[str, dict[float, list[dict]]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(runs, key=lambda r: (list(LABELS).index(r["method"]), r["rate"], r["seed"])):
        cells[run["method"]][run["rate"]].append(run)
    return cells


def summarise(runs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """`ratio` is the geometric mean over seeds of the test loss over that of the swept `linear`."""
    chosen = []
    for method, cells in by_method_and_rate(runs).items():
        losses = {rate: mean_loss(cell, "val_loss") for rate, cell in cells.items()}
        swept = method not in CONTROLLERS
        for rate in [min(losses, key=losses.__getitem__)] if swept else cells:
            label = LABELS[method] + ("" if swept or len(cells) == 1 else f", built with {rate:g}")
            row = {
                "method": method,
                "label": label,
                "rate": rate,
                "runs": len(cells) if swept else 1,
            }
            row["at_edge"] = swept and len(cells) > 1 and rate in (min(cells), max(cells))
            chosen.append((row, cells[rate]))
    reference = next((cell for row, cell in chosen if row["method"] == "linear"), None)
    return [row | _results(cell, reference) for row, cell in chosen]


def _results(runs: list[dict], reference: list[dict] | None) -> dict[str, Any]:
    losses = [run["test_loss"] for run in runs]
    results: dict[str, Any] = {"test_losses": losses, "diverged": losses.count(None)}
    results |= dict.fromkeys(("test_loss", "margin", "test_accuracy", "ratio", "ratio_interval"))
    if results["diverged"]:
        return results
    results["test_loss"], results["margin"] = mean_and_margin(losses)
    if runs[0]["test_accuracy"] is not None:
        results["test_accuracy"] = statistics.fmean(run["test_accuracy"] for run in runs)
    if reference:
        others = [run["test_loss"] for run in reference]
        results["ratio"], results["ratio_interval"] = paired_ratio(losses, others)
    return results


def table(rows: Sequence[dict[str, Any]]) -> str:
    lines = [("Method", "Runs a seed", "Rate", "Test loss", "Accuracy", "Ratio (95% interval)")]
    for row in rows:
        loss = f"diverged in {row['diverged']}" if row["diverged"] else f"{row['test_loss']:.4g}"
        loss += "" if row["margin"] is None else f" +/- {row['margin']:.2g}"
        ratio = "" if row["ratio"] is None else f"{row['ratio']:.3f}"
        if row["ratio_interval"] and row["method"] != "linear":
            ratio += " ({:.3f} to {:.3f})".format(*row["ratio_interval"])
        untuned = row["method"] in UNTUNED and row["method"] != "default"
        rate = "" if untuned else f"{row['rate']:g}" + " (edge)" * row["at_edge"]
        accuracy = "" if row["test_accuracy"] is None else f"{row['test_accuracy']:.1%}"
        lines.append((row["label"], str(row["runs"]), rate, loss, accuracy, ratio))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    cells = [[text.ljust(w) for text, w in zip(line, widths, strict=True)] for line in lines]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(line) + " |" for line in cells)
