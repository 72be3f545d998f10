import contextlib
import io
import json
import os
import random

import numpy as np
import pytest
import torch
from support import ROOT, python, run, settings

from lrpilot import checkpoint
from lrpilot.control.rules import ALL_FEATURES
from lrpilot.errors import UserError
from lrpilot.run.cluster import Cluster
from lrpilot.run.inheritance import inherited
from lrpilot.run.plan import plan_run
from lrpilot.run.state import restore
from main import build_model, build_optimizers

# Written by: main.py --env CartPole-v1 --workers 1 --hidden-size 4 --max-episodes 5
FORMAT_1 = ROOT / "tests/files/checkpoint-format-1.dat"


@pytest.fixture
def state():
    return checkpoint.load(FORMAT_1)


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def test_a_file_of_format_1_still_resumes(state):
    args = settings(**inherited(state, {}))
    model = build_model(args)
    (optimizer,) = build_optimizers(args, model)
    restore(state, model, [optimizer])
    torch.testing.assert_close(dict(model.state_dict()), state["model"])
    moments = optimizer.state[next(model.parameters())]
    assert moments["step"] == state["updates"] > 0
    assert moments["exp_avg"].is_shared()
    actor = checkpoint.actor_of(state)
    assert actor.act(np.zeros((1, 4)), actor.initial_state(1))[0].shape == (1,)


# The stored scores are of runs whose level this guard did not lift.
WITHOUT_SHORT_STEP = """
import runpy, sys
from lrpilot.control.guards import Band

Band.lowest_level = lambda *_: 0.0
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


# Written by: main.py --architecture mlp --max-steps 6 --update-freq 3 --val-size 100
#     --test-episodes 2 --workers 1 --hidden-size 4 --max-episodes 4
@pytest.mark.parametrize("version", range(1, checkpoint.FORMAT + 1))
def test_a_pilot_of_each_format_scores_as_it_did_and_trains_on(version, tmp_path):
    path = ROOT / f"tests/files/pilot-format-{version}.dat"
    features = {1: 29, 2: 31, 3: 61, 4: 67}[version]
    before = checkpoint.load(path)
    assert (before["format"], before["actor"]["observations"]) == (version, features)
    flags = f"{path} --json --num-episodes 2 --seed 1000000"
    result = python("-c", WITHOUT_SHORT_STEP, ROOT / "test.py", *flags.split(), cwd=tmp_path)
    assert json.loads(result.stdout)["reward_mean"] == pytest.approx(before["best_score"], rel=1e-3)

    latest = tmp_path / "trained_models/LRPilot-v0.dat"
    checkpoint.save(before, latest)
    checkpoint.save(before | {"best_score": 99.0}, best := latest.with_suffix(".best.dat"))
    result = run("main.py --load --workers 1 --gpu-ids -1 --max-episodes 8", tmp_path)
    assert result.returncode == 0, result.stderr
    after = checkpoint.load(latest)
    for key in ("features", "controls"):  # with all controls, it grows to the present tables
        assert set(before["actor"][key]) <= set(after["actor"][key])
    assert after["actor"]["observations"] == (len(ALL_FEATURES) if version >= 3 else features)
    assert after["updates"] > before["updates"]
    assert before["best_score"] * 0.999 <= checkpoint.load(best)["best_score"] < 99  # scored anew


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: b"", "truncated or damaged"),
        (lambda state: saved(state)[:-200], "truncated or damaged"),
        (lambda state: b"version https://git-lfs", "not an lrpilot checkpoint"),
        (lambda state: saved(state["model"]), "no format number"),
        (lambda state: saved([1, 2]), "no format number"),
        (lambda state: saved(state | {"format": 99}), "newer than this lrpilot"),
        (lambda state: saved(state | {"updates": None}), "lacks updates"),
        (
            lambda state: saved(state | {"actor": state["actor"] | {"controls": ["decay2"]}}),
            "needs decay2, which this lrpilot lacks",
        ),
        (lambda state: saved(state | {"model": {}}), "weights do not fit"),
        (lambda state: saved(state | {"model": {1: 2}}), "weights do not fit"),
    ],
)
def test_a_bad_file_gets_a_clear_message(state, tmp_path, spoil, message):
    (tmp_path / "bad.dat").write_bytes(spoil(state))
    with pytest.raises(UserError, match=message):
        checkpoint.load(tmp_path / "bad.dat")


def test_a_flipped_bit_is_never_a_silent_misread(state, tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "flipped.dat", 0
    for _ in range(100):
        content = bytearray(FORMAT_1.read_bytes())
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        path.write_bytes(content)
        try:
            torch.testing.assert_close(
                checkpoint.load(path)["model"], state["model"], rtol=0, atol=0
            )
        except UserError:
            refused += 1
    assert refused > 30


def test_loading_runs_no_code(state, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "code.dat").write_bytes(saved(state | {"extra": MakesFolder()}))
    with pytest.raises(UserError, match="not plain values and tensors"):
        checkpoint.load(tmp_path / "code.dat")
    assert not (tmp_path / "ran").exists()


def test_flags_that_do_not_fit_the_checkpoint_are_named(state, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint.save(state, tmp_path / "trained_models/CartPole-v1.dat")
    given = {"env": "CartPole-v1", "load": True, "hidden_size": 8, "model": "CONV"}
    with contextlib.ExitStack() as held:
        problems = plan_run(given, Cluster(), held).problems
    assert [problem.partition(".")[0] for problem in problems] == [
        "--model is CONV, but the checkpoint has MLP",
        "--hidden-size is 8, but the checkpoint has 4",
    ]


def test_a_checkpoint_of_another_environment_is_refused(state):
    with pytest.raises(UserError, match="do not fit this environment"):
        restore(state, build_model(settings(env="Pendulum-v1", hidden_size=4)), [])
