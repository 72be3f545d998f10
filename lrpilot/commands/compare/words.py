"""A comparison as a table and its closing sentences, for the terminal or as Markdown."""

import re
from collections.abc import Callable

from lrpilot.commands.compare.summary import Row, reference_of
from lrpilot.intervals import Paired
from lrpilot.tasks.base import BaseTask

_MARKUP = re.compile(r"[\\`*\[\]>&|!~$#]|(?<![^\W_])_|_(?![^\W_])")
_STANDING = {"better": "better than", "worse": "worse than", "unclear": "not clearly apart from"}


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal obeys."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def as_markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text)).replace("<", "&lt;")


def _score(row: Row) -> str:
    if (mean := row.mean()) is None:
        return f"diverged in {row.scores.count(None)}"
    return f"{mean:#.4g}" + (f" +/- {row.margin:.2g}" if row.margin else "")


def _accuracy(row: Row) -> str:
    accuracy = row.mean("test_accuracy")
    return "" if accuracy is None or row.mean() is None else f"{accuracy:.1%}"


def _table(rows: list[Row], objective: str, escape: Callable[[str], str]) -> list[str]:
    """A column with nothing in it is left out."""
    cells: dict[str, Callable[[Row], object]] = {
        "Method": lambda row: row.entrant.label,
        "Training runs": lambda row: row.training_runs,
        "Runs a seed": lambda row: len(row.sweep),
        "Rate": lambda row: row.rate and f"{row.rate:g}" + " (edge)" * row.at_edge,
        f"Test {objective}": _score,
        "Accuracy": _accuracy,
        "Against the sweep": lambda row: row.against_sweep,
        "Against the shipped": lambda row: row.against_shipped,
    }
    columns = []
    for head, cell in cells.items():
        texts = [escape(str(text or "")) for text in (head, *map(cell, rows))]
        if any(texts[1:]):
            width = max(map(len, texts))
            columns.append([text.ljust(width) for text in (texts[0], "-" * width, *texts[1:])])
    return ["| " + " | ".join(line) + " |" for line in zip(*columns, strict=True)]


def _standing(paired: Paired, other: str) -> str:
    diverged = "diverged seeds: {} against {}".format(*paired.diverged) * any(paired.diverged)
    figures = "; ".join(filter(None, (str(paired), diverged)))
    return f"{_STANDING[paired.outcome]} {other}, at {figures}"


def closing(rows: list[Row]) -> list[str]:
    """A sentence for each controller, the user's last. It claims only what an interval shows."""
    reference, sentences, shown = reference_of(rows), [], list[Paired]()
    count = len(reference.sweep) if reference else 0
    sweep = f"the best of a sweep of {count} rates" if count > 1 else "the one rate that was given"
    steered = [row for row in rows if row.entrant.controller and row.entrant.kind.usual]
    for row in sorted(steered, key=lambda row: row.against_shipped is not None):
        others = {"the shipped controller": row.against_shipped, sweep: row.against_sweep}
        if pairs := {other: paired for other, paired in others.items() if paired}:
            assert row.entrant.controller
            name = row.entrant.controller.name
            who = f"{row.entrant.kind.label} with " + (
                f"{name}, after {row.training_runs:,} training runs,"
                if row.against_shipped
                else "the shipped controller"
            )
            standings = (_standing(paired, other) for other, paired in pairs.items())
            sentences.append(f"{who} is {', and '.join(standings)}.")
            shown += pairs.values()
    if any(paired.same_run for paired in shown):
        return ["Every seed gave the same run, so there is no interval.", *sentences]
    if any(paired.outcome == "unclear" for paired in shown):
        return ["Where two are not clearly apart, more --seeds may tell.", *sentences]
    return sentences


def _notes(rows: list[Row], task: BaseTask) -> list[str]:
    paired = [p for row in rows for p in (row.against_sweep, row.against_shipped) if p and p.pairs]
    better = "higher" if task.maximize else "lower"
    forms = {"differences" if one.ratio is None else "ratios" for one in paired}
    notes = {
        "Rates are chosen on validation data.": any(row.rate for row in rows),
        f"Against: {' or '.join(sorted(forms))}, paired by seed, with 95% intervals; {better} is "
        "better.": bool(paired),
        "The sweep is of warm-up and linear decay.": any(row.against_sweep for row in rows),
        "(edge): still the first or last rate, after widening. Give other --rates.": any(
            row.at_edge for row in rows
        ),
    }
    return [note for note, applies in notes.items() if applies]


def page(
    title: str, task: BaseTask, rows: list[Row], notes: list[str], escape: Callable[[str], str]
) -> str:
    seeds = len(rows[0].runs)
    parts = (
        [escape(f"{title}, {seeds} paired seed{'s' * (seeds > 1)}")],
        _table(rows, task.objective_name, escape),
        map(escape, _notes(rows, task) + notes),
        map(escape, closing(rows)),
    )
    return "\n\n".join(filter(None, map("\n".join, parts))) + "\n"
