import json
import math
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter

from lrpilot.loggers import Loggers, missing_extras


def record(kind, steps, **more):
    return {"kind": kind, "time": 1.5, "episodes": 2, "updates": 3, "steps": steps, **more}


RECORDS = [
    record("episode", 10, reward=-1.0, env="CartPole-v1", rates=[0.1, 0.2]),
    record("episode", 10, reward=-2.0),
    record("update", 20, loss=0.25, kl=math.nan, norm=math.inf, entropy=None, dropped=False),
]
COUNTS = {
    f"{kind}/{key}" for kind in ("episode", "update") for key in ("time", "episodes", "updates")
}
TAGS = COUNTS | {"episode/reward", "update/loss"}


def run(directory, records, *, tensorboard=True, wandb=False):
    warnings = []
    loggers = Loggers(
        directory, "Env-v0", {"lr": 0.5}, tensorboard=tensorboard, wandb=wandb, warn=warnings.append
    )
    for each in records:
        loggers.write(each)
    loggers.close()
    loggers.close()
    return warnings


def read_events(directory):
    events = EventAccumulator(str(directory / "tensorboard" / "Env-v0")).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def read_wandb(directory):
    """An offline run is a LevelDB log: blocks of 32 KiB, holding chunks with 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = directory.glob("wandb/offline-run-*/*.wandb")
    data, at, pending, records = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if 0 < -at % 32768 < 7:
            at += -at % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # a whole record, or the last part of one
            records.append(Record.FromString(pending))
            pending = b""
    return records


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")  # this turns off its telemetry too
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    import wandb

    yield wandb
    wandb.teardown()


def test_event_files_hold_the_finite_numbers(tmp_path):
    assert run(tmp_path, RECORDS) == []
    events = read_events(tmp_path)
    assert set(events) == TAGS
    assert events["episode/reward"] == [(10, -1.0), (11, -2.0)]
    assert events["update/loss"] == [(20, 0.25)]


def test_events_can_be_read_while_the_run_goes_on(tmp_path):
    loggers = Loggers(tmp_path, "Env-v0", {}, tensorboard=True, wandb=False, warn=pytest.fail)
    loggers.write(RECORDS[0])
    assert read_events(tmp_path)["episode/reward"] == [(10, -1.0)]
    loggers.close()


def test_a_resumed_run_continues_the_curve_from_its_checkpoint(tmp_path):
    run(tmp_path, [record("episode", steps, reward=1.0) for steps in (10, 20, 30)])
    run(tmp_path, [record("event", 20), record("episode", 25, reward=2.0)])
    assert read_events(tmp_path)["episode/reward"] == [(10, 1.0), (20, 1.0), (25, 2.0)]


def test_an_offline_wandb_run_holds_the_same_numbers(tmp_path, monkeypatch, offline_wandb):
    monkeypatch.setattr(sys, "argv", ["main.py", "--env-kwargs", "token=s3cr3t"])
    assert run(tmp_path, RECORDS, tensorboard=False, wandb=True) == []
    files = [path for path in tmp_path.glob("wandb/offline-run-*/**/*") if path.is_file()]
    assert not [path for path in files if b"s3cr3t" in path.read_bytes()]
    records = read_wandb(tmp_path)
    rows = [as_dict(each.history.item) for each in records if each.HasField("history")]
    assert {key for row in rows for key in row if "/" in key} == TAGS
    assert [row["steps"] for row in rows] == [10, 10, 20]
    assert [row.get("episode/reward") for row in rows] == [-1.0, -2.0, None]
    assert any(each.metric.step_metric == "steps" for each in records)
    header = next(each.run for each in records if each.HasField("run"))
    assert (header.project, header.display_name) == ("lrpilot", "Env-v0")
    assert as_dict(header.config.update)["lr"] == 0.5
    assert any(each.HasField("exit") for each in records)


def test_a_logger_that_cannot_start_warns_once(tmp_path):
    (tmp_path / "tensorboard").write_text("a file in the folder's place")
    (warning,) = run(tmp_path, RECORDS)
    assert "TensorBoard" in warning


@pytest.mark.parametrize("methods", [["write"], ["close"], ["write", "close"]])
def test_a_full_disk_warns_once(tmp_path, monkeypatch, methods):
    def fail(*args):
        raise OSError("No space left on device")

    for method in methods:
        monkeypatch.setattr(RecordWriter, method, fail)
    (warning,) = run(tmp_path, RECORDS)
    assert "No space left on device" in warning


def test_one_logger_outlives_the_other(tmp_path, monkeypatch, offline_wandb):
    def fail(*args, **kwargs):
        raise BrokenPipeError

    monkeypatch.setattr(offline_wandb, "init", fail)
    (warning,) = run(tmp_path, RECORDS, wandb=True)
    assert "wandb" in warning
    assert set(read_events(tmp_path)) == TAGS


def test_a_disabled_wandb_is_reported(tmp_path, monkeypatch, offline_wandb):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    (warning,) = run(tmp_path, RECORDS, tensorboard=False, wandb=True)
    assert "wandb login" in warning


def test_missing_extras_name_their_install_commands(tmp_path, monkeypatch):
    assert missing_extras(True, True) == []
    for name in ("tensorboard", "wandb"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    (tmp_path / "wandb").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        both, neither = missing_extras(True, True), missing_extras(False, False)
    assert 'pip install ".[tensorboard]"' in both[0]
    assert 'pip install ".[wandb]"' in both[1]
    assert neither == []


def test_looking_for_extras_does_not_import_them():
    code = (
        "import sys; from lrpilot.loggers import missing_extras; missing_extras(True, True); "
        "sys.exit(len({'tensorboard', 'wandb'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], check=True)


def test_steps_rise_along_each_tensorboard_curve_whatever_order_records_come_in(tmp_path):
    arrivals = [10, 30, 20, 30, 30, 90]
    run(
        tmp_path,
        [record("episode", steps, reward=i) for i, steps in enumerate(arrivals)],
        tensorboard=True,
    )
    steps, rewards = zip(*read_events(tmp_path)["episode/reward"], strict=True)
    assert (steps, rewards) == ((10, 30, 31, 32, 33, 90), (0, 1, 2, 3, 4, 5))
