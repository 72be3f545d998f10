"""Real runs of main.py. A launch is slow, so each one is checked in several ways."""

import json
import os
import shutil
import signal

import psutil
import pytest
import torch
from support import TINY, Trainer, alive, run, settings, wait_for

import train
from lrpilot import checkpoint
from main import build_model, build_optimizers
from test import evaluation_env

# Its scores are negative, which a "best" that starts from 0 would never save.
ENV = "Pendulum-v1"
LATEST, BEST = f"trained_models/{ENV}.dat", f"trained_models/{ENV}.best.dat"
NORMALISER = "actor.normaliser._extra_state"


def steps_of(state):
    return [int(optimizer["state"][0]["step"]) for optimizer in state["optimizers"]]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Two workers, suspended and woken, met by a second run, and stopped by Ctrl-C."""
    flags = f"--env {ENV} --workers 2 --max-time inf --hidden-size 16 --test-episodes 2"
    with Trainer(f"{flags} --test-interval 0.5", tmp_path_factory.mktemp("first")) as trainer:
        trainer.wait_for_updates([0, 1])
        wait_for(lambda: trainer.records("test"))
        agents = trainer.agents()
        trainer.titles, trainer.family = set(agents), trainer.process.children(recursive=True)

        everyone = [trainer.process, *agents.values()]
        os.killpg(trainer.process.pid, signal.SIGTSTP)
        wait_for(lambda: all(p.status() == psutil.STATUS_STOPPED for p in everyone))
        trainer.rival = run(f"main.py {flags} --overwrite", trainer.folder)
        os.killpg(trainer.process.pid, signal.SIGCONT)
        wait_for(lambda: all(p.status() != psutil.STATUS_STOPPED for p in everyone))

        os.killpg(trainer.process.pid, signal.SIGINT)
        trainer.status = trainer.process.wait(60)
        wait_for(lambda: not any(map(alive, trainer.family)), timeout=10)
    return trainer


@pytest.fixture
def folder(first, tmp_path):
    return shutil.copytree(first.folder, tmp_path / "copy")


def test_titles(first):
    assert first.titles == {"Train Agent: 0", "Train Agent: 1", "Test Agent"}


def test_ctrl_c_stops_cleanly_and_saves(first):
    assert first.status == 0
    assert "Stopping on SIGINT" in first.output
    assert "Traceback" not in first.output
    assert not first.records("event")
    assert (
        checkpoint.load(first.folder / LATEST)["updates"] >= first.records("update")[-1]["updates"]
    )


def test_piped_output_is_plain(first):
    assert not set(b"\x1b\r") & set(first.output_path.read_bytes())


def test_workers_share_the_optimizer_and_the_statistics(first):
    state = checkpoint.load(first.folder / LATEST)
    # Lock-free: two steps at one instant may count as one.
    assert steps_of(state) == [pytest.approx(state["updates"], rel=0.05, abs=1)]
    assert state["model"][NORMALISER][0, 0] == state["steps"]


def test_a_negative_best_is_saved(first):
    best = max(record["reward_mean"] for record in first.records("test"))
    assert checkpoint.load(first.folder / BEST)["best_score"] == best < 0


def test_a_second_run_is_kept_out_of_the_folder(first):
    assert first.rival.returncode == 2
    assert "Another run is writing to trained_models" in first.rival.stderr


def test_load_resumes_everything_and_feeds_the_loggers(folder, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    before = checkpoint.load(folder / LATEST)
    checkpoint.save(checkpoint.load(folder / BEST) | {"best_score": -0.5}, folder / BEST)
    unbeatable = (folder / BEST).read_bytes()
    flags = "--load --workers 1 --max-episodes 2 --lr 1e-12 --tensorboard-logger --wandb"
    result = run(f"main.py --env {ENV} {flags}", folder)
    assert result.returncode == 0, result.stderr

    after = checkpoint.load(folder / LATEST)
    assert after["episodes"] == before["episodes"] + 2
    assert steps_of(after)[0] - steps_of(before)[0] == after["updates"] - before["updates"] > 0
    assert after["model"][NORMALISER][0, 0] == after["steps"] > before["steps"]
    assert after["settings"]["hidden_size"] == 16
    torch.testing.assert_close(*(s["model"]["actor.head.weight"] for s in (after, before)))
    assert after["best_score"] == -0.5
    assert (folder / BEST).read_bytes() == unbeatable

    events = EventAccumulator(str(folder / "logs/tensorboard" / ENV)).Reload()
    assert len(events.Scalars("episode/reward")) == 2
    (offline,) = folder.glob("logs/wandb/offline-run-*/*.wandb")
    assert b"episode/reward" in offline.read_bytes()


def test_overwrite_with_frozen_statistics_own_optimizers_and_sigterm(first, folder):
    flags = f"--env {ENV} --workers 2 --max-time inf --no-shared-optimizer --optimizer RMSprop"
    with Trainer(f"{flags} --load-rms-data --overwrite", folder) as trainer:
        wait_for(lambda: "Training on" in trainer.output)
        trainer.wait_for_updates([0, 1])
        family = trainer.process.children(recursive=True)
        trainer.process.terminate()
        assert trainer.process.wait(60) == 0
        wait_for(lambda: not any(map(alive, family)), timeout=10)
    state, earlier = checkpoint.load(folder / LATEST), checkpoint.load(first.folder / LATEST)
    torch.testing.assert_close(state["model"][NORMALISER], earlier["model"][NORMALISER])
    assert [start["updates"] for start in trainer.records("start")] == [0]
    best = folder / BEST
    assert not best.exists() or checkpoint.load(best)["settings"]["optimizer"] == "RMSprop"
    assert len(steps_of(state)) == 2
    assert min(steps_of(state)) > 0
    assert sum(steps_of(state)) == state["updates"]


def test_everything_wrong_is_refused_at_once_and_nothing_is_changed(folder):
    before = (folder / LATEST).read_bytes()
    flags = "--workers 0 --gamma 2 --lr fast --wrokers 2 --gpu-ids 99"
    result = run(f"main.py --env {ENV} {flags}", folder)
    assert result.returncode == 2
    for words in ("6 problems", "--workers is 0", "--gamma", "--lr", "Did you mean", "--gpu-ids"):
        assert words in result.stderr
    assert "--load to resume it, --overwrite to replace it" in result.stderr
    assert (folder / LATEST).read_bytes() == before


def test_the_test_script_repeats_the_saved_score_in_a_fresh_process(first):
    result = run(f"test.py {BEST} --json --num-episodes 2 --seed 1000000", first.folder)
    report = json.loads(result.stdout)
    assert report["episodes"] == 2
    assert report["reward_mean"] == checkpoint.load(first.folder / BEST)["best_score"]


def test_each_process_takes_its_gpu_before_it_makes_an_environment(monkeypatch):
    class Placed(Exception):
        pass

    def make_vec(env_id, count, device, **options):
        raise Placed(device, chosen.pop())

    args, chosen = settings(**TINY, gpu_ids=(5, 2, 7)), []
    model = build_model(args)
    (optimizer,) = build_optimizers(args, model)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr("gymnasium.make_vec", make_vec)
    monkeypatch.setattr(train, "setproctitle", lambda title: None)
    for rank, gpu in enumerate([5, 2, 7, 5]):
        with pytest.raises(Placed) as placed:
            train.train(rank, args, model, optimizer)
        assert placed.value.args == (f"cuda:{gpu}", gpu)
    with pytest.raises(Placed, match="'cuda:7', 7"):
        evaluation_env(args, 2)
