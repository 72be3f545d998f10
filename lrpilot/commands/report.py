"""`lrpilot report`: a training run as one HTML page that needs no other file and no network."""

import base64
import html
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lrpilot.errors import UserError, refuse
from lrpilot.fields import option, take
from lrpilot.files import refuse_foreign, write_atomically
from lrpilot.flags import FlagParser
from lrpilot.plotting import ACCENT, PALETTE, add_legend, new_figure, plain_ticks, render
from lrpilot.run.outlook import by_updates, gain_curve, outlook
from lrpilot.run.records import Records, last_run, scrubbed, shareable
from lrpilot.terminal import clock

# The kind of record, its key, the chart's title, and how to read it.
_CHARTS = (
    ("test", "reward_mean", "Test score", "Mean reward on fixed seeds. The highest is saved."),
    ("episode", "reward", "Training reward", "With exploration noise."),
    ("test", "val_loss_mean", "Test: final validation loss", "The trainee's, on the fixed seeds."),
    ("episode", "val_loss", "Training: final validation loss", "The trainee's, in each episode."),
    ("test", "objective_mean", "Test: final metric", "The task's own, on the fixed seeds."),
    ("episode", "objective", "Training: final metric", "The task's own, in each episode."),
    ("update", "entropy", "Entropy", "How much the policy explores."),
    ("update", "explained_variance", "Explained variance", "1 is a perfect critic."),
    ("update", "value_loss", "Value loss", "In standard deviations of the return, squared."),
    ("update", "grad_norm", "Gradient norm", "Before clipping."),
    ("update", "approx_kl", "Approximate KL", "How far PPO moves the policy in a rollout."),
    ("update", "clip_fraction", "Clip fraction", "The share of steps that PPO clips."),
)
_OPENING = rb"<!doctype html>.{,200}<title>lrpilot: "  # by which an earlier page is known
_POINTS = 60
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 1100px; margin: 2em auto;
       padding: 0 1em }
.facts, .charts { display: grid; gap: 1em; margin: 1.5em 0 }
.facts { grid-template-columns: repeat(auto-fit, minmax(120px, 1fr)) }
.facts div { background: #f3f5f7; border-radius: 6px; padding: .6em 1em }
.facts b { display: block; font-size: 1.4em }
.charts { grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }
figure { margin: 0 } img { width: 100% } figcaption span, td:first-child { color: #667 }
pre { white-space: pre-wrap }
td { padding: .1em 1.5em .1em 0; vertical-align: top; white-space: pre-wrap }
"""


@dataclass(frozen=True, kw_only=True)
class Report:
    """The page"""

    out: str | None = option(
        None, "the file to write (default: ENV_report.html beside the metrics)"
    )


def _chart(records: Records, key: str, title: str, caption: str) -> str:
    points = sorted((r["episodes"], r[key]) for r in records if isinstance(r.get(key), int | float))
    if not points or (key == "entropy" and not any(value for _, value in points)):
        return ""
    twin = key.replace("objective", "val_loss")  # the same, for a task without a metric
    if twin != key and all(record.get(key) in (None, record.get(twin)) for record in records):
        return ""
    data, (figure, (panel,)) = np.array(points, dtype=float), new_figure(1, 5.4, 2.8)
    if len(data) > 2 * _POINTS:
        parts = np.array_split(data, _POINTS)
        x = [part[:, 0].mean() for part in parts]
        low, middle, high = np.array([np.percentile(p[:, 1], (25, 50, 75)) for p in parts]).T
        panel.fill_between(x, low, high, color=PALETTE[0], alpha=0.2, linewidth=0)
        panel.plot(x, middle, color=PALETTE[0])
        caption += " Median and middle half."
    else:
        panel.plot(*data.T, color=PALETTE[0], marker="o", markersize=3)
    if saved := [r for r in records if r.get("best") and r.get(key) is not None]:
        panel.plot(saved[-1]["episodes"], saved[-1][key], "*", color=ACCENT, markersize=13)
    panel.set_xlabel("episodes")
    return _embedded(figure, title, caption)


def _gain(updates: Records) -> str:
    """The summed gain, and where its latest rate would lead in half as many episodes again."""
    episodes, gained = gain_curve(updates)
    if len(episodes) < 2:
        return ""
    caption, (figure, (panel,)) = "Summed over the updates' gradients.", new_figure(1, 5.4, 2.8)
    panel.plot(episodes, gained, color=PALETTE[0])
    if trend := by_updates(updates):
        ahead = np.array([0, episodes[-1] / 2])
        low, middle, high = (
            gained[-1] + (trend.gain + k * trend.margin) * ahead for k in (-1, 0, 1)
        )
        panel.fill_between(episodes[-1] + ahead, low, high, color=ACCENT, alpha=0.15, linewidth=0)
        panel.plot(episodes[-1] + ahead, middle, "--", color=ACCENT)
        caption += " Dashed: if the last third's rate held."
    panel.set(xlabel="episodes", ylabel="fall in the loss")
    panel.yaxis.set_major_formatter(PercentFormatter(1))
    return _embedded(figure, "Would more episodes pay?", caption)


def _over_steps(title: str, caption: str, lines: dict[str, tuple], **axes: Any) -> str:
    figure, (panel,) = new_figure(1, 5.4, 2.8)
    for (name, line), colour in zip(lines.items(), (ACCENT, *PALETTE), strict=False):
        panel.plot(*line, color=colour, label=name)
    panel.set(xlabel="step", **axes)
    plain_ticks(panel.yaxis)
    add_legend(figure, panel.lines)
    return _embedded(figure, title, caption)


def _chosen(curves: dict[str, Any]) -> str:
    """What each entrant of the verdict set on its first seed."""
    trained = curves["trained"]
    rates = {name: (curve["steps"], curve["rates"]) for name, curve in curves.items()}
    factors = {role: (trained["steps"], f) for role, f in (trained.get("factors") or {}).items()}
    momentum = (
        {"trained": (trained["steps"], trained["momentum"])} if trained.get("momentum") else {}
    )
    log: dict[str, Any] = {"yscale": "log"}
    charts = (
        ("Rates chosen", "On the verdict's first seed, before the factors.", rates, log),
        ("Factors by role", "Each role's rate over the one chosen.", factors, log),
        ("Momentum chosen", "For Adam, its first beta.", momentum, {"ylim": (0, 1)}),
    )
    return "".join(_over_steps(*chart, **axes) for *chart, axes in charts if chart[2])


def _embedded(figure: Figure, title: str, caption: str) -> str:
    image = base64.b64encode(render(figure, "svg")).decode()
    return (
        f"<figure><figcaption><b>{title}</b><br><span>{caption}</span></figcaption>"
        f'<img alt="{title}" src="data:image/svg+xml;base64,{image}"></figure>'
    )


def page(kinds: dict[str, Records]) -> str:
    # A metrics file of an earlier version holds paths and secrets.
    stored = [start.get("settings", {}) for start in kinds["start"]]
    settings, pairs = shareable(stored[-1]), [p for s in stored for p in s.get("env_kwargs") or ()]

    def safe(value: Any) -> str:
        text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        return html.escape(scrubbed(text, pairs))

    def table(rows: Iterable[tuple[Any, Any]]) -> str:
        lines = (f"<tr><td>{safe(k)}</td><td>{safe(v)}</td></tr>" for k, v in rows if v is not None)
        return f"<table>{''.join(lines)}</table>"

    ran = {
        "task": kinds["start"][-1].get("trainee", settings.get("task")),
        "target": kinds["start"][-1].get("target"),
        "controller": kinds["start"][0].get("controller"),
        "lrpilot": [*dict.fromkeys(s["version"] for s in kinds["start"] if "version" in s)] or None,
    }
    last = max(
        (record for records in kinds.values() for record in records), key=lambda r: r["time"]
    )
    scores = [test["reward_mean"] for test in kinds["test"] if test.get("best")]
    facts = {
        "best test score": f"{scores[-1]:.4g}" if scores else "none yet",
        "episodes": f"{last['episodes']:,}",
        "updates": f"{last.get('updates', 0):,}",
        "time": clock(last["time"]),
        **({"workers' CPU time": clock(last["cpu_seconds"])} if "cpu_seconds" in last else {}),
        "resumes": sum(bool(start.get("resumed")) for start in kinds["start"]),
        "events": len(kinds["event"]),
    }
    verdict = (kinds["verdict"] or [{}])[-1]
    title = safe(f"lrpilot: {settings.get('env')}, {settings.get('algo')}")
    events = [(clock(event["time"]), event.get("message")) for event in kinds["event"]]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>{table(ran.items())}"
        '<div class="facts">'
        + "".join(f"<div><b>{value}</b>{name}</div>" for name, value in facts.items())
        + "</div>"
        + (f"<pre>{safe(verdict['message'])}</pre>" if "message" in verdict else "")
        + (f"<p>{safe(ahead['message'])}</p>" if (ahead := outlook(kinds)) else "")
        + '<div class="charts">'
        + _gain(kinds["update"])
        + (_chosen(verdict["curves"]) if verdict.get("curves") else "")
        + "".join(_chart(kinds[kind], *rest) for kind, *rest in _CHARTS)
        + "</div>"
        + (f"<h2>Events</h2>{table(events)}" if events else "")
        + f"<details><summary>Settings</summary>{table(sorted(settings.items()))}</details></html>"
    )


def main() -> None:
    parser = FlagParser("Draw a training run as one self-contained HTML page.", Report)
    parser.add_positional("metrics", "an ENV_metrics.jsonl, or the log folder that holds one")
    given, problems = parser.read()
    refuse(problems)
    path = Path(given["metrics"])
    if path.is_dir():
        found = sorted(path.glob("*_metrics.jsonl"))
        if len(found) != 1:
            raise UserError(f"{path} holds {len(found)} files named ENV_metrics.jsonl. Name one.")
        path = found[0]
    beside = path.with_name(path.stem.removesuffix("_metrics") + "_report.html")
    out = Path(take(Report, given).out or beside)
    if out.suffix not in (".html", ".htm"):
        raise UserError(f"--out is {str(out)!r}; it must be an .html file.")
    kinds = last_run(path)
    refuse_foreign(out, _OPENING, "a report of lrpilot's")
    write_atomically(out, page(kinds).encode(errors="replace"))
    print(f"Wrote {out}")
