"""Processes that fail, and folders that cannot be written."""

import resource

import pytest
from support import ROOT, Trainer, alive, run, wait_for

from lrpilot import checkpoint
from lrpilot.errors import UserError
from lrpilot.files import append_lines, claim_folder, read_records

FLAGS = "--env faulty:Faulty-v0 --workers 1 --max-time inf --test-episodes 1 --test-interval 0.2"
LATEST = "trained_models/Faulty-v0.dat"
# Runs, once, the code in a file that is named after its process.
FAULTY = """
import multiprocessing, os, pathlib, time
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Faulty(CartPoleEnv):
    def __init__(self):
        super().__init__()
        self.order = pathlib.Path(multiprocessing.current_process().name)
        if multiprocessing.parent_process():
            if multiprocessing.current_process().daemon:
                raise RuntimeError("a daemon cannot start a DataLoader")
            os.posix_spawnp("sleep", ["sleep", "600"], os.environ)

    def step(self, action):
        if self.order.exists():
            code = self.order.read_text()
            self.order.unlink()
            exec(code)
        return super().step(action)

gymnasium.register("Faulty-v0", Faulty, max_episode_steps=50)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    return tmp_path


def inflict(trainer, title, code):
    """The report of the failure that `code` causes."""
    count = len(trainer.records("event"))
    (trainer.folder / "order").write_text(code)
    (trainer.folder / "order").rename(trainer.folder / title)
    (event,) = wait_for(lambda: trainer.records("event")[count:])
    assert event["message"].startswith(f"{title} failed")
    return event["message"]


def test_failures_are_reported_and_restarted_up_to_the_limit(folder):
    worker, tester = "Train Agent: 0", "Test Agent"
    with Trainer(f"{FLAGS} --max-restarts 2 --hang-timeout 10", folder) as trainer:
        trainer.wait_for_updates([0])
        (helper,) = trainer.agents()[worker].children()
        message = inflict(trainer, worker, "os.kill(os.getpid(), 9)")
        assert "killed by SIGKILL" in message
        assert "Restarted it (1 of 2)" in message
        wait_for(lambda: not alive(helper), timeout=10)
        updates = len(trainer.records("update"))  # until it decides again, it is given longer
        wait_for(lambda: trainer.records("update")[updates:])

        assert "exited with status 0" in inflict(trainer, tester, "os._exit(0)")
        assert "it hung" in inflict(trainer, worker, "time.sleep(600)")
        assert "MemoryError" in inflict(trainer, tester, "bytearray(2**60)")
        family = trainer.process.children(recursive=True)
        message = inflict(trainer, worker, "1 / 0")
        assert all(words in message for words in ("faulty.py", "ZeroDivisionError", "Giving up"))
        assert trainer.process.wait(60) == 1
        wait_for(lambda: not any(map(alive, family)), timeout=10)
    assert checkpoint.load(folder / LATEST)["updates"] >= trainer.records("update")[-1]["updates"]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_is_survived_and_a_killed_parent_leaves_nothing(folder):
    with Trainer(f"{FLAGS} --save-interval 0.2", folder) as trainer:
        trainer.wait_for_updates([0])
        # Writes now fail part of the way through a checkpoint, as they do on a full disk.
        limits = trainer.process.rlimit(resource.RLIMIT_FSIZE)
        size = (folder / LATEST).stat().st_size
        trainer.process.rlimit(resource.RLIMIT_FSIZE, (size // 2, limits[1]))
        wait_for(lambda: "The earlier file is intact" in trainer.output)
        kept = checkpoint.load(folder / LATEST)["updates"]
        trainer.process.rlimit(resource.RLIMIT_FSIZE, limits)
        wait_for(lambda: checkpoint.load(folder / LATEST)["updates"] > kept)

        wait_for(lambda: trainer.records("test"))
        family = trainer.process.children(recursive=True)
        assert sum(process.name() == "sleep" for process in family) == 2
        trainer.process.kill()
        wait_for(lambda: not any(map(alive, family)), timeout=10)
    with claim_folder(folder / "trained_models/.lock", "--save-model-dir"):
        assert checkpoint.load(folder / LATEST)["updates"] > kept


LOADER = """
import os, own_tasks, torch

class Rows(torch.utils.data.Dataset):
    x, y = own_tasks.points(400, 0)

    def __len__(self):
        return 400

    def __getitem__(self, i):
        if i == int(os.environ["BAD_ROW"]):
            raise KeyError("no such row")
        return self.x[i], self.y[i]

def task():
    return own_tasks.changed(train=torch.utils.data.DataLoader(Rows(), 32, num_workers=2), steps=12)
"""


@pytest.mark.parametrize("row", [300, -1])
def test_a_loader_with_workers_ends_in_one_message_or_in_none(tmp_path, monkeypatch, row):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.setenv("BAD_ROW", str(row))
    (tmp_path / "job.py").write_text(LOADER)
    flags = "--workers 2 --gpu-ids -1 --max-steps 2 --max-episodes 4 --verdict-seeds 2"
    result = run(f"main.py --task job:task {flags}", tmp_path)
    output = result.stdout + result.stderr
    assert "Traceback" not in output
    assert (result.returncode, output.count("job.py:12")) == ((1, 1) if row > 0 else (0, 0)), output


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    refused = pytest.raises(UserError, match=r"Cannot write to .*file/logs.*another --log-dir")
    with refused, claim_folder(tmp_path / "file/logs/.lock", "--log-dir"):
        pass


def test_a_line_that_was_cut_off_does_not_spoil_the_next(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text('{"a": 1}\n{"a": ')
    append_lines(path, '{"a": 3}\n')
    assert read_records(path) == [{"a": 1}, {"a": 3}]
