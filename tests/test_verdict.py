"""How a run on a learning-rate environment starts and ends."""

import contextlib
import json
import os
import signal

import pytest
import torch
from advice import follow
from support import (
    ROOT,
    TINY_FLAGS,
    Trainer,
    lively_checkpoint,
    read_records,
    run,
    settings,
    wait_for,
)

from lrpilot import __version__, checkpoint
from lrpilot.errors import UserError
from lrpilot.run import verdict
from lrpilot.run.cluster import Cluster
from lrpilot.run.inheritance import inherited
from lrpilot.run.plan import Plan, plan_run
from lrpilot.run.progress import Reporter, SharedProgress
from lrpilot.run.settings import resolve
from lrpilot.run.start import load_start, take_over_files
from main import build_model

LATEST, BEST = "trained_models/LRPilot-v0.dat", "trained_models/LRPilot-v0.best.dat"
TASKS = ROOT / "tests/own_tasks.py"
ONE = "--workers 1 --gpu-ids -1"


def planned(**given):
    with contextlib.ExitStack() as held:
        return plan_run({"workers": 1, "gpu_ids": (-1,), **given}, Cluster(), held)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_verdict_reaches_for_five_seeds_and_then_takes_a_quarter():
    assert [verdict.seeds_for(n) for n in (4, 30, 40, 60, 120, 5000)] == [3, 4, 5, 5, 10, 16]


def test_a_run_on_ones_own_task_ends_with_a_verdict_that_the_test_script_repeats(folder):
    task = f"--task {TASKS}:with_workers"
    budget = "--max-steps 3 --max-episodes 24 --verdict-seeds 5"
    result = run(f"main.py {task} {ONE} --from-scratch {budget}", folder)
    assert result.returncode == 0, result.stderr
    (record,) = read_records(folder, "verdict")
    assert record["trained"] < 0.9 * record["start"]
    assert record["start"] == pytest.approx(record["default"], rel=0.2)
    assert record["outcome"] == "better"
    assert "Training helped" in result.stdout
    assert not read_records(folder, "event")
    assert result.stderr == ""  # the loader's workers end without a word
    (start,) = read_records(folder, "start")
    assert (start["trainee"], start["version"]) == (".../own_tasks.py:with_workers", __version__)
    assert not {"architecture", "dataset", "trainee_optimizer"} & set(start["settings"])
    for path in [*folder.glob("logs/*"), *folder.glob("trained_models/*.dat")]:
        assert str(ROOT).encode() not in path.read_bytes(), path

    assert "asks to import" in run(f"test.py {BEST}", folder).stderr
    flags = f"--json --seed {verdict.FIRST_SEED} --num-episodes {record['seeds']}"
    report = json.loads(follow(result.stdout, "test", folder, flags).stdout)
    assert report["default"] == pytest.approx(record["default"])
    assert report["val_loss_mean"] == pytest.approx(record["trained"])

    follow(result.stdout, "draw", folder)
    page = (folder / "logs/LRPilot-v0_report.html").read_text()
    assert all(words in page for words in ("Training helped", "Rates chosen", "Factors by role"))


def test_episodes_that_all_diverge_fail_the_run(folder):
    result = run(f"main.py {TINY_FLAGS} {ONE} --architecture {TASKS}:always_nan", folder)
    assert result.returncode == 1
    assert "Every episode diverged" in result.stdout
    assert "PilotLR(" not in result.stdout
    assert not (folder / BEST).exists()


def test_a_budget_that_ends_before_the_first_update_offers_nothing(folder):
    result = run(f"main.py {TINY_FLAGS} {ONE} --max-time 0.1", folder)
    assert "Nothing was trained" in result.stdout
    assert "PilotLR(" not in result.stdout
    assert [record["outcome"] for record in read_records(folder, "verdict")] == ["untrained"]
    assert not (folder / BEST).exists()


def test_ctrl_c_ends_an_endless_run_and_a_second_skips_the_verdict(folder):
    with Trainer(f"{TINY_FLAGS} {ONE} --max-time inf --verdict-seeds 5000", folder) as trainer:
        trainer.wait_for_updates([0])
        os.killpg(trainer.process.pid, signal.SIGINT)
        wait_for(lambda: "Ctrl-C skips" in trainer.output)
        os.killpg(trainer.process.pid, signal.SIGINT)
        assert trainer.process.wait(30) == 0
    assert "No verdict" in trainer.output
    assert "Traceback" not in trainer.output
    assert checkpoint.load(folder / LATEST)["updates"] > 0


def test_one_diverged_seed_does_not_outvote_twice_the_loss_on_the_others():
    others = [1.0] * 15 + [None]
    record = verdict.judged({"trained": [2.0] * 16, "start": others, "default": others})
    assert record["outcome"] == "worse"
    assert "start    1        trained / start = 2.000   diverged in 1" in record["message"]


def test_one_run_on_every_seed_claims_nothing():
    record = verdict.judged({"trained": [0.897] * 3, "start": [1.0] * 3, "default": [1.1] * 3})
    assert (record["outcome"], record["against_start"]["interval"]) == ("unclear", None)
    assert not any(words in record["message"] for words in ("0.897 to", "fresh", "helped"))


@pytest.mark.parametrize(
    ("trained", "start", "shown"),
    [
        ([0.9e-6, 1.1e-6], [3e-5, 3e-5], ["1e-06", "3e-05", "= 0.0332 ("]),
        ([1000.01, 1000.03], [1000.04, 1000.06001], ["1000.02", "1000.05"]),
        ([-2.0, -1.1], [0.0, 1.0], ["-1.55", "trained - start = -2.05 ("]),
    ],
)
def test_figures_have_the_digits_that_tell_them_apart(trained, start, shown):
    message = verdict.judged({"trained": trained, "start": start, "default": start})["message"]
    assert all(text in message for text in shown), message


def test_the_time_left_counts_what_is_under_way_and_what_is_kept_for_the_verdict(monkeypatch):
    now = [100.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    reporter = Reporter(SharedProgress(settings(max_episodes=4, max_time=100)))
    reporter.progress.beats[0] = 200
    reporter.beat()
    assert reporter.progress.beats[0] == 200  # the allowance for starting lasts until a decision
    for share in (0.0, 0.25, 0.5):
        reporter.decided(share)
        now[0] += 5
    reporter.beat()
    assert reporter.progress.beats[0] == now[0]
    assert reporter.progress.training_left(1) == pytest.approx(3.5 * 20)
    reporter.progress.reserve(70)
    assert (reporter.progress.training_left(1), reporter.progress.share_used) == (15, 0.5)


def test_a_flag_that_is_given_wins_over_what_is_inherited():
    shipped = checkpoint.load(checkpoint.SHIPPED)
    assert inherited(shipped, {})["family"]
    for given in ({"architecture": "lenet5"}, {"batch_size": 32}, {"task": "a:b"}):
        assert not settings(**inherited(shipped, given) | given).family
    own = {"settings": shipped["settings"] | {"task": "a:b", "steps": 9}}
    assert not {"task", "steps"} & set(inherited(own, {"dataset": "mnist", "update_freq": 2}))


def test_controls_are_all_for_a_new_run_and_the_checkpoints_own_on_load(folder):
    assert (planned().args.controls, planned().args.learner) == ("all", "held")
    assert (planned().args.steps, planned(max_time=9).args.steps) == (60, None)
    checkpoint.save(checkpoint.load(ROOT / "tests/files/pilot-format-2.dat"), folder / LATEST)
    assert (planned(load=True).args.controls, planned(load=True).args.learner) == (
        "level",
        "groups",
    )
    lively_checkpoint(folder / LATEST, "LRPilot-v0", controls="all")
    assert "checkpoint has all" in planned(load=True, controls="level").problems[0]


@pytest.mark.parametrize("version", [1, 2])
def test_statistics_alone_come_from_any_format_and_the_weights_are_new(folder, version):
    stored = checkpoint.load(ROOT / f"tests/files/pilot-format-{version}.dat")
    checkpoint.save(stored, folder / LATEST)
    plan = planned(load_rms_data=True, overwrite=True, architecture="mlp")
    model = build_model(plan.args)
    assert load_start(plan, model, [], None) == "from scratch"
    ours, theirs = model.actor.normaliser.pooled(), checkpoint.actor_of(stored).normaliser.pooled()
    torch.testing.assert_close(ours[:, : theirs.shape[1]], theirs)
    with pytest.raises(UserError, match="other observations"):
        load_start(
            Plan(plan.args, loaded=checkpoint.load(ROOT / "tests/files/checkpoint-format-1.dat")),
            model,
            [],
            None,
        )


def test_nothing_goes_before_its_replacement_and_a_damaged_best_is_set_aside(folder):
    state = checkpoint.load(lively_checkpoint(folder / LATEST, "LRPilot-v0"))
    (folder / BEST).write_bytes(b"PK damaged")
    (blocked := folder / "trained_models/.LRPilot-v0.dat.part").mkdir()  # now no save succeeds
    progress = SharedProgress(settings())
    with pytest.raises(UserError, match="earlier file is intact"):
        take_over_files(settings(overwrite=True), state, progress)
    blocked.rmdir()
    (note,) = take_over_files(settings(load=True), state, progress)
    assert f"set aside as {BEST}.damaged" in note
    assert (folder / f"{BEST}.damaged").read_bytes() == b"PK damaged"


@pytest.mark.parametrize("requeues", ["", "1"])
def test_one_machine_with_an_old_rendezvous_id_is_a_new_run(folder, monkeypatch, requeues):
    state = checkpoint.load(lively_checkpoint(folder / LATEST, "LRPilot-v0"))
    checkpoint.save(state | {"unfinished_job": "X", "agents": ["an earlier one"]}, folder / LATEST)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "X")
    monkeypatch.setenv("SLURM_RESTART_COUNT", requeues)
    assert planned().restarted == bool(requeues)


def test_a_restart_by_torchrun_leaves_a_finished_run_as_it_is(folder, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")  # this process plays the agent
    command = "main.py --env CartPole-v1 --workers 1 --max-episodes 3 --test-episodes 1 --overwrite"
    assert run(command, folder).returncode == 0
    files = {path: path.read_bytes() for path in folder.glob("*/Cart*")}
    again = run(command, folder)
    assert (again.returncode, "already finished" in again.stdout) == (0, True)
    assert files == {path: path.read_bytes() for path in folder.glob("*/Cart*")}
    assert not planned(env="CartPole-v1", load=True).finished  # it has another agent


def test_absurd_values_are_refused_by_flag():
    given = {"hidden_size": 10**6, "batch_size": 10**9, "workers": 5000, "num_envs": 10**7}
    given |= {"target_score": float("nan"), "steps": 10**12, "verdict_seeds": 1}
    named = {problem.split()[0] for problem in resolve(given)[1]}
    assert named == {"--" + name.replace("_", "-") for name in given}
