"""What `python main.py` gains on one task, against a sweep and against Optuna's TPE.

Every ratio is a test loss in a plain loop, on fresh seeds, over that of the best run of a sweep.
Results are kept, so the same command resumes. With no task it prints and draws what there is.
"""

import argparse
import functools
import itertools
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

from common import ROOT, hardware

from lrpilot.commands.compare.entrants import REFERENCE, Controller, Entrant
from lrpilot.commands.compare.runner import Race, tested_task
from lrpilot.commands.compare.settings import Job
from lrpilot.commands.compare.summary import summarise
from lrpilot.control.controls import CONTROLS, ROLES
from lrpilot.control.schedule import Controls, warmup_and_decay
from lrpilot.intervals import paired_ratio
from lrpilot.plotting import ACCENT, PALETTE, new_figure, render
from lrpilot.run.jobs import Store
from lrpilot.run.machine import cores
from lrpilot.tasks.fingerprint import digest, fingerprint
from lrpilot.watch.groups import GroupWriter

VARIANTS = {
    "a3c": "",
    "ppo": "--algo ppo",
    "scratch": "--from-scratch",
    "level-only": "--explore level",
    "no-shape": "--explore level roles momentum",
    "no-roles": "--explore level shape momentum",
    "no-momentum": "--explore level shape roles",
}
SEARCH_SEED = 1000  # TPE compares its trials on one seed, as is usual


def train(job, folder, flags, marks):
    """One run, stopped and resumed at each mark. No test chooses among its checkpoints."""
    for earlier, mark in itertools.pairwise([0, *marks]):
        if not (kept := folder / f"{mark}.dat").exists():
            command = f"--task {job.task} --max-episodes {mark - earlier} --gpu-ids -1 "
            command += "--verdict-seeds 0 --test-episodes 1 --test-interval inf "
            command += "--load" if earlier else f"--overwrite {flags}"
            folders = ["--save-model-dir", folder, "--log-dir", folder]
            main = [sys.executable, "main.py", *command.split(), *folders]
            subprocess.run(main, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
            shutil.copy(folder / "LRPilot-v0.dat", kept)
            (folder / "LRPilot-v0.best.dat").unlink()  # or the next stretch would score it again
        yield mark, kept


def constant_run(job, values, seed, part="test"):
    """Warm-up and linear decay, with every control held at one value."""
    task = tested_task(job)
    model = task.new_model(seed)
    optimizer = task.optimizer_for(model)
    for group in optimizer.param_groups if "decay" in values else ():
        group["weight_decay"] = values["decay"]
    writer, factors = GroupWriter(optimizer), tuple(values.get(role, 1.0) for role in ROLES)
    with task.randomness(seed + 1).active():
        for step, batch in enumerate(itertools.islice(task.batches(seed), task.steps)):
            rate = values["level"] * warmup_and_decay(step, task.steps)
            writer.write(Controls(rate, factors, task.traits.momentum ** (1 / values["memory"])))
            task.compute_gradients(model, batch)
            optimizer.step()
    loss = task.score(model, part).loss
    return {"test_loss": loss if math.isfinite(loss) else None}


def search(job, trials, reach):
    """TPE's best values after each trial. Its first trial is the untuned default."""
    import optuna

    task, best = tested_task(job), []
    names = [group["role"] for group in task.groups_of(task.new_model(0))] + ["memory"]

    def objective(trial):
        values = {
            n: trial.suggest_float(n, math.exp(-reach), math.exp(reach), log=True) for n in names
        }
        values["level"] = trial.suggest_float("level", 1e-4, 0.1, log=True)
        return constant_run(job, values, SEARCH_SEED, "val")["test_loss"] or math.inf

    optuna.logging.set_verbosity("ERROR")
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, multivariate=True))
    study.enqueue_trial(dict.fromkeys(names, 1.0) | {"level": task.traits.rate})
    study.optimize(objective, trials, callbacks=[lambda study, _: best.append(study.best_params)])
    return {"best": best}


def row_of(store, job, seeds, entrant, rates=None):
    race = Race(job, tested_task(job), [entrant], range(seeds), rates)
    return summarise(race.run(store, cores()), False)[0].as_record()


def measure(name, args):
    job, folder = Job(task=f"benchmarks.own_tasks:{name}"), args.results / name
    store, path = Store(folder / "runs.jsonl"), folder / "losses.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    best = row_of(store, job, args.seeds, Entrant(REFERENCE), [args.guess * f for f in (0.5, 1, 2)])
    results |= {"title": tested_task(job).name, "rate": best["rate"], "sweep": best["test_losses"]}
    curves = results.setdefault("curves", {})

    def pilot(checkpoint):
        entrant = Entrant("pilot", Controller(name, checkpoint and str(checkpoint)))
        return row_of(store, job, args.seeds, entrant)["test_losses"]

    for variant in args.variants:
        stops = train(job, folder / variant, VARIANTS[variant], args.marks)
        curves[variant] = {} if variant == "scratch" else {0: pilot(None)}
        curves[variant] |= {mark: pilot(checkpoint) for mark, checkpoint in stops}
    content, trials = fingerprint(tested_task(job), SEARCH_SEED), args.marks[-1]
    searches = {
        digest([content, trials, r]): functools.partial(search, job, trials, r) for r in args.tpe
    }

    def constant(values):
        jobs = {
            digest([content, values, seed]): functools.partial(constant_run, job, values, seed)
            for seed in range(args.seeds)
        }
        return [run["test_loss"] for run in store.fill(jobs, cores(), "runs")]

    for reach, found in zip(args.tpe, store.fill(searches, cores(), "searches"), strict=True):
        curves[f"TPE within e^{reach:g}"] = {m: constant(found["best"][m - 1]) for m in args.marks}
    for decay in args.decays:
        values = {"level": best["rate"], "memory": 1.0, "decay": decay}
        results.setdefault("decays", {})[f"{decay:g}"] = constant(values)
    path.write_text(json.dumps(results))


def cell(losses, others):
    ratio, interval = paired_ratio(losses, others)
    return "diverged" if ratio is None else "{:.3f} ({:.3f} to {:.3f})".format(ratio, *interval)


def show(folder, drawn):
    everything = {
        p.parent.name: json.loads(p.read_text()) for p in sorted(folder.glob("*/losses.json"))
    }
    for results in everything.values():
        print(f"\n{results['title']}: best rate {results['rate']:g}, {len(results['sweep'])} seeds")
        for label, curve in results["curves"].items():
            print(f"  {label:18}", *(f"{n}: {cell(x, results['sweep'])}" for n, x in curve.items()))
            if label.startswith("TPE") and (ours := results["curves"].get("a3c")):
                print(f"  {'a3c over it':18}", *(f"{n}: {cell(ours[n], curve[n])}" for n in curve))
        for decay, losses in results.get("decays", {}).items():
            print(f"  weight decay {decay:5}", cell(losses, results["sweep"]))
    if not (drawn := [everything[name] for name in drawn if name in everything]):
        return
    figure, panels = new_figure(len(drawn), 3.2 * len(drawn), 3.4)
    colours = {"a3c": ACCENT}
    for panel, results in zip(panels, drawn, strict=True):
        panel.axhline(1, color="black", linewidth=0.8)
        for label, curve in results["curves"].items():
            points = [(int(n), *paired_ratio(x, results["sweep"])) for n, x in curve.items()]
            x, ratios, intervals = zip(*(point for point in points if point[1]), strict=True)
            colour = colours.setdefault(label, PALETTE[(len(colours) - 1) % len(PALETTE)])
            panel.plot(x, ratios, marker="o", markersize=3, color=colour, label=label)
            panel.fill_between(x, *zip(*intervals, strict=True), color=colour, alpha=0.15, lw=0)
        panel.set_title(results["title"], fontsize=9)
        panel.set_xlabel("training runs")
    panels[0].set_ylabel("test loss over the sweep's best")
    lines = {line.get_label(): line for panel in panels for line in panel.lines[1:]}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    (folder / "curves.png").write_bytes(render(figure, "png"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help="functions of own_tasks.py")
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=["a3c"])
    parser.add_argument("--marks", nargs="+", type=int, default=[32, 96, 200], help="episodes")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--guess", type=float, default=8e-3, help="the rate that a sweep starts at")
    span = CONTROLS["input"].span
    help = f"search each factor within e^X either way; the controller's bound is {span}"
    parser.add_argument("--tpe", nargs="*", type=float, default=[], metavar="X", help=help)
    help = "weight decays to try at the sweep's best rate"
    parser.add_argument("--decays", nargs="*", type=float, default=[], help=help)
    parser.add_argument("--results", type=Path, default=ROOT / "runs/controls")
    args = parser.parse_args()
    print(hardware())
    for name in args.tasks:
        measure(name, args)
    show(args.results, ("resnet18", "convnet", "transformer", "fine_tuning"))


if __name__ == "__main__":
    main()
