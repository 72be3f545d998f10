"""`lrpilot compare`, from its flags to its files."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from support import lively_checkpoint

from lrpilot import __version__, checkpoint
from lrpilot.commands.compare.entrants import METHODS, read_controllers
from lrpilot.commands.compare.folder import RESULTS, Folder
from lrpilot.errors import UserError


def results():
    return json.loads(Path("comparison/results.json").read_text())


def test_every_method_runs_and_the_command_resumes(lrpilot):
    methods = f"--methods {' '.join(METHODS)} --rates 1e-5 3e-3 1e6"
    command = f"compare --architecture mlp --steps 40 --seeds 1 {methods} --workers 1"
    assert "18 runs, 0 of them done" in lrpilot(command)
    first = results()["rows"]
    rows = {row["method"]: row for row in first}
    assert list(rows) == list(METHODS)
    assert results()["settings"].items() >= {"architecture": "mlp", "steps": 40}.items()
    assert (rows["linear"]["rate"], rows["linear"]["runs"], rows["pilot"]["runs"]) == (3e-3, 3, 1)
    assert rows["pilot"]["ratio"] < 1.2 < rows["untrained"]["ratio"]
    assert len({row["test_loss"] for row in first}) == len(METHODS)
    assert all(Path("comparison", name).read_bytes()[1:4] == b"PNG" for name in RESULTS[2:])

    log = Path("comparison/runs.jsonl")
    header, run, *rest = log.read_text().splitlines()
    log.write_text("\n".join([header, *rest, run[:-100]]))  # as a kill during a write leaves it
    assert "18 runs, 17 of them done" in lrpilot(command)
    assert results()["rows"] == first
    assert "another steps" in lrpilot(command + " --steps 41", fails=True)


def test_controllers_are_named_counted_and_judged(lrpilot, job, tmp_path):
    stuck = checkpoint.load(checkpoint.shipped_for("level"))  # the band would lift any other
    stuck["episodes"] = 96
    stuck["settings"] |= {"initial_lr": 1e-9, "action_range": 1.01}
    stuck["settings"] |= dict.fromkeys(("task", "architecture"), "trap:main")
    checkpoint.save(stuck, tmp_path / "stuck.dat")
    shutil.copy(checkpoint.SHIPPED, "copy.dat")
    Path("trap.py").write_text("open('sprung', 'w')")
    job("")
    name = "_$\\no$|<b>"
    output = lrpilot(
        f"compare --task {tmp_path}/job.py:mine --methods pilot linear "
        f"--checkpoint '{name}=stuck.dat' copy.dat --rates 1e-3 3e-3 --workers 1"
    )
    found = results()
    mine, copy, shipped, sweep = found["rows"]
    assert [row["controller"] for row in found["rows"]] == [name, "copy", "shipped", None]
    assert (mine["training_runs"], shipped["training_runs"]) == (96, 0)
    assert mine["against_shipped"]["interval"][0] > 1
    assert copy["test_scores"] == shipped["test_scores"]
    assert f"{name}, after 96 training runs, is worse than the shipped controller" in output
    assert "not clearly apart from the shipped controller" in output.splitlines()[-1]
    assert not Path("sprung").exists()

    assert sweep["rate"] > 3e-3
    assert not sweep["at_edge"]
    assert f"a sweep of {sweep['runs']} rates" in output

    assert "half of its val chose the rates" in output
    assert all(run["val_loss"] != run["test_loss"] for run in found["runs"])

    assert (found["versions"]["lrpilot"], found["optimizer"]) == (__version__, "AdamW")
    digest = hashlib.sha256(Path("stuck.dat").read_bytes()).hexdigest()
    assert found["controllers"][name] == {"sha256": digest, "episodes": 96}
    written = "".join(path.read_text() for path in Path("comparison").glob("*.[jm]*"))
    assert not any(word in written for word in ("resnet18", "fashion-mini", str(tmp_path)))
    assert r"\_\$\\no\$\|&lt;b\>" in Path("comparison/table.md").read_text()


def test_the_metric_chooses_the_rate_and_is_reported(lrpilot, job):
    task = job("metric=lambda model, batch: -model(batch[0]).abs().mean(), maximize=True")
    output = lrpilot(f"compare {task} --methods default linear --rates 1e-4 1e-2 1 --workers 1")
    found = results()

    def best(key, sign):
        runs = [run for run in found["runs"] if run["rate"]]
        totals = {run["rate"]: 0 for run in runs}
        for run in runs:
            totals[run["rate"]] += sign * run[key]
        return max(totals, key=totals.get)

    default, sweep = found["rows"]
    assert sweep["rate"] == best("val_score", 1) != best("val_loss", -1)
    gap = default["test_score"] - sweep["test_score"]
    assert default["against_sweep"]["difference"] == pytest.approx(gap)
    assert "Test metric" in output
    assert "higher is better" in output


def test_a_changed_config_file_is_another_run(lrpilot, job):
    dropout = "torch.nn.Dropout(json.loads(pathlib.Path('config.json').read_text()))"
    task = job(f"steps=5, model=lambda: torch.nn.Sequential({dropout}, own_tasks.network())")
    losses = []
    for value, kept in ((0.1, 0), (0.5, 0), (0.1, 1)):
        Path("config.json").write_text(str(value))
        output = lrpilot(f"compare {task} --methods default --seeds 1 --workers 1")
        assert f"1 runs, {kept} of them done" in output
        losses.append(results()["rows"][0]["test_loss"])
    assert losses[0] == losses[2] != losses[1]


def test_a_changed_table_is_another_run_and_its_name_stays_text(lrpilot, tmp_path):
    path, flags = tmp_path / "<img>_*x*.csv", "--architecture mlp --steps 5 --seeds 1 --workers 1"
    for step, kept in ((1, 0), (1, 1), (2, 0)):
        rows = [f"{i % 2},{i * step % 7},{i % 5}" for i in range(60)]
        path.write_text("\n".join(["kind,a,b", *rows]))
        output = lrpilot(f"compare {flags} --dataset {path} --label-column kind --methods default")
        assert f"1 runs, {kept} of them done" in output
    assert "Label: column 1 ('kind')" in output
    assert results()["settings"]["dataset"] == path.name
    assert Path("comparison/table.md").read_text().startswith(r"mlp on &lt;img\>\_\*x\*.csv")


@pytest.mark.parametrize("name", [*RESULTS, "runs.jsonl"])
def test_a_file_of_the_users_is_never_replaced(lrpilot, name):
    Path(name).write_text('{"mine": 1}\n')
    for flag in ("", "--overwrite"):
        message = lrpilot(f"compare --task own_tasks:regression --out . {flag}", fails=True)
        assert f"holds {name}, which this version of compare did not write" in message
    assert Path(name).read_text() == '{"mine": 1}\n'


def test_results_are_replaced_until_the_user_edits_them(tmp_path):
    for content, overwrite in ((b"1", False), (b"2", True), (b"3", False)):
        Folder(tmp_path, {}, overwrite).write([content] * 4)
    folder = Folder(tmp_path, {}, False)
    (tmp_path / "table.md").write_text("3, and a remark")
    with pytest.raises(UserError, match=r"holds table\.md,"):
        folder.write([b"4"] * 4)
    assert (tmp_path / "results.json").read_text() == "3"


def test_controllers_get_the_shortest_names_that_tell_them_apart(tmp_path):
    paths = [tmp_path / name for name in ("a/x.best.dat", "b/x.best.dat", "lr=3.dat")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        shutil.copy(checkpoint.SHIPPED, path)
    controllers = read_controllers([*map(str, paths), f"n={paths[2]}"], tmp_path)
    assert [one.name for one in controllers] == ["a/x.best", "b/x.best", "lr=3", "n"]
    paths[0].write_bytes(b"a trainer's next save")
    assert Path(controllers[0].path).read_bytes() == checkpoint.SHIPPED.read_bytes()


def test_bad_input_gets_one_message(lrpilot, tmp_path):
    lively_checkpoint(tmp_path / "pole.dat", "CartPole-v1")
    for flags, message in {
        "--seeds 0 --methods plateau": "2 problems",
        "--checkpoint mine=gone.dat": "Cannot read the checkpoint gone.dat",
        "--checkpoint mine=": "must be PATH or NAME=PATH",
        "--checkpoint pole.dat": "trained on 'CartPole-v1'",
        f"--checkpoint shipped={checkpoint.SHIPPED}": "Two controllers are called 'shipped'",
        f"--checkpoint {checkpoint.SHIPPED} --methods linear": "Add pilot",
    }.items():
        assert message in lrpilot(f"compare {flags}", fails=True)
    assert not Path("comparison").exists()
