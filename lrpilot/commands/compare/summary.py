"""From runs to rows: rates are chosen on validation data, and results reported on test data."""

import statistics
from dataclasses import asdict, dataclass
from typing import Any

from lrpilot.commands.compare.entrants import REFERENCE, SHIPPED, Controller, Entrant
from lrpilot.commands.compare.runner import Sweep, best_rate, rate_beyond
from lrpilot.intervals import Paired, compare_paired, mean_and_margin
from lrpilot.run.jobs import Record


@dataclass
class Row:
    entrant: Entrant
    sweep: Sweep
    rate: float | None  # the chosen one
    at_edge: bool
    against_sweep: Paired | None = None
    against_shipped: Paired | None = None

    @property
    def runs(self) -> list[Record]:
        return self.sweep[self.rate]

    @property
    def scores(self) -> list[Any]:
        return [run["test_score"] for run in self.runs]

    @property
    def training_runs(self) -> int:
        return self.entrant.controller.training_runs if self.entrant.controller else 0

    def mean(self, key: str = "test_score", rate: float | None = None) -> float | None:
        """Over the seeds. None if one of them diverged."""
        values = [run[key] for run in self.sweep[rate or self.rate]]
        return None if None in values else statistics.fmean(values)

    @property
    def margin(self) -> float | None:
        """Half the width of the mean score's interval."""
        return None if None in self.scores else mean_and_margin(self.scores)[1] or None

    def as_record(self) -> dict[str, Any]:
        entrant, sweep, shipped = self.entrant, self.against_sweep, self.against_shipped
        return {
            "method": entrant.method,
            "controller": entrant.controller and entrant.controller.name,
            "label": entrant.label,
            "training_runs": self.training_runs,
            "runs": len(self.sweep),
            "rate": self.rate,
            "at_edge": self.at_edge,
            **{key: self.mean(key) for key in ("test_score", "test_loss", "test_accuracy")},
            "margin": self.margin,
            "test_scores": self.scores,
            "test_losses": [run["test_loss"] for run in self.runs],
            "diverged": self.scores.count(None),
            "ratio": sweep and sweep.ratio,
            "against_sweep": sweep and asdict(sweep),
            "against_shipped": shipped and asdict(shipped),
        }


def reference_of(rows: list[Row]) -> Row | None:
    return next((row for row in rows if row.entrant.method == REFERENCE), None)


def summarise(sweeps: dict[Entrant, Sweep], maximize: bool) -> list[Row]:
    rows = {
        entrant: Row(entrant, sweep, best_rate(sweep, maximize), bool(rate_beyond(sweep, maximize)))
        for entrant, sweep in sweeps.items()
    }

    def against(row: Row, other: Entrant) -> Paired | None:
        if other == row.entrant or other not in rows:
            return None
        return compare_paired(row.scores, rows[other].scores, maximize)

    for entrant, row in rows.items():
        row.against_sweep = against(row, Entrant(REFERENCE))
        row.against_shipped = against(row, Entrant(entrant.method, Controller(SHIPPED)))
    return list(rows.values())
