"""Two real torchrun agents on 127.0.0.1, each with a folder of its own."""

import contextlib
import re
import shutil
import socket
import threading

import pytest
import torch.distributed as dist
from support import ROOT, Trainer, alive, lively_checkpoint, wait_for

from lrpilot import checkpoint
from lrpilot.run.cluster import _fresh_prefix

LATEST = "trained_models/CartPole-v1.dat"
SPARE = "trained_models/.CartPole-v1.spare"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # the loopback
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def start(rank, flags, restarts=0):
        folder = tmp_path / f"machine{rank}"
        folder.mkdir(exist_ok=True)
        launcher = (
            f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --node-rank {rank} "
            f"--master-addr 127.0.0.1 --master-port {port} --max-restarts {restarts}"
        )
        flags = f"--env CartPole-v1 --workers 1 {flags}"
        return held.enter_context(Trainer(flags, folder, launcher.split()))

    with contextlib.ExitStack() as held:
        yield start


def finish(*machines):
    for one in machines:
        assert one.process.wait(300) == 0, one.output
    digests = [re.findall(r"ends with weights (\w+)", one.output)[-1] for one in machines]
    assert len(set(digests)) == 1


def test_two_machines_learn_together_and_recover_from_a_killed_follower(machine):
    flags = "--max-time 280 --target-score 450 --test-interval 1 --save-interval 0.5 --overwrite"
    leader, follower = machine(0, flags, restarts=1), machine(1, flags)
    leader.wait_for_updates([0, 1])
    assert set(wait_for(lambda: len(leader.agents()) == 2 and leader.agents())) == {
        "Train Agent: 0",
        "Test Agent",
    }
    assert set(follower.agents()) == {"Train Agent: 1"}

    family = follower.process.children(recursive=True)
    follower.process.kill()
    wait_for(lambda: not any(map(alive, family)), timeout=30)
    wait_for(lambda: "Lost contact with another machine" in leader.output)
    follower = machine(1, flags)
    finish(leader, follower)

    first, second = leader.records("start")
    assert first["updates"] == 0 < second["updates"]
    assert {r["rank"] for r in leader.records("update") if r["time"] > second["time"]} == {0, 1}
    assert (
        checkpoint.load(leader.folder / "trained_models/CartPole-v1.best.dat")["best_score"] >= 450
    )
    assert not list(follower.folder.glob("*/*"))


def test_a_leader_that_is_lost_with_its_disk_is_replaced_and_the_budget_goes_on(machine, tmp_path):
    flags = "--max-episodes 120 --save-interval 0.2 --test-episodes 2"
    # As the holder of the checkpoint, the machine that does not host torchrun's store leads.
    lively_checkpoint(tmp_path / "machine1" / LATEST, "CartPole-v1")
    survivor, leader = machine(0, f"{flags} --load", restarts=1), machine(1, f"{flags} --load")
    leader.wait_for_updates([0, 1])
    spare = survivor.folder / SPARE
    wait_for(lambda: spare.exists() and checkpoint.load(spare)["episodes"] >= 10)
    leader.__exit__()
    shutil.rmtree(leader.folder)
    finish(survivor, machine(1, f"{flags} --load"))

    (start,) = survivor.records("start")
    end = checkpoint.load(survivor.folder / LATEST)
    assert start["episodes"] >= 10
    assert end["spent"]["episodes"] == end["episodes"] >= 120
    episodes = survivor.records("episode")
    assert end["episodes"] == start["episodes"] + len(episodes)
    assert all(sum(r["rank"] == rank for r in episodes) < 110 for rank in (0, 1))
    observed = end["model"]["actor.normaliser._extra_state"][0, 0]
    assert observed == pytest.approx(end["steps"], abs=200)


def test_one_machines_bad_flags_stop_both_with_the_reason(machine):
    for one in (machine(0, ""), machine(1, "--gamma 7 --hidden-size 32")):
        assert one.process.wait(120) != 0
        assert "Machine 1: --gamma" in one.output
        assert "--hidden-size differs between the machines: 64, 32" in one.output


SLOW_THEN_BROKEN = """
import multiprocessing, pathlib, time
import own_tasks

def task():
    if multiprocessing.current_process().name.startswith("ForkServer"):  # one of the verdict's
        pathlib.Path("judging").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.05)
        raise OSError("the disk is gone")
    return own_tasks.changed(steps=4)
"""


def test_the_others_wait_for_a_verdict_and_its_failure_restarts_nothing(
    machine, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}")
    (tmp_path / "job.py").write_text(SLOW_THEN_BROKEN)
    flags = "--env LRPilot-v0 --task ../job.py:task --max-steps 2 --max-episodes 4 --overwrite"
    leader, follower = (machine(rank, f"{flags} --gpu-ids -1", restarts=1) for rank in (0, 1))
    wait_for(lambda: (leader.folder / "judging").exists() and "ends with" in follower.output)
    assert checkpoint.load(leader.folder / "trained_models/LRPilot-v0.dat")["finished_job"]
    wait_for(lambda: leader.records("test"))
    assert any(alive(p) and "main.py" in " ".join(p.cmdline()) for p in follower.process.children())
    (leader.folder / "go").touch()
    finish(leader, follower)
    assert "The verdict failed" in leader.output
    assert len(leader.records("start")) == 1


def test_each_attempt_agrees_on_a_prefix_of_its_own_in_a_used_store():
    store = dist.HashStore()

    def attempt():
        agreed = []
        threads = [
            threading.Thread(target=lambda r=rank: agreed.append(_fresh_prefix(store, r, 3)))
            for rank in range(3)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return agreed

    names = attempt() + attempt()
    assert names == [names[0]] * 3 + [names[3]] * 3
    assert names[0] != names[3]
