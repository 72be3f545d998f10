"""What a run stores, what a stored file may decide, and the advice for going on."""

import contextlib
import shutil

import pytest
from advice import follow
from support import ROOT, lively_checkpoint, read_records, run, settings

from lrpilot import checkpoint
from lrpilot.errors import UserError
from lrpilot.run.cluster import Cluster
from lrpilot.run.inheritance import inherited, keep_places
from lrpilot.run.plan import plan_run
from lrpilot.run.records import scrubbed, shareable

TRAP = "import pathlib\npathlib.Path('ran').touch()\ndef main(): pass"
SERVICE = """
import multiprocessing, pathlib, gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

def make(token, colour, side):
    if multiprocessing.parent_process() and not (marker := pathlib.Path("failed")).exists():
        marker.touch()
        raise ConnectionError(f"{token} was refused")
    return CartPoleEnv()

gymnasium.register("Service-v0", make, max_episode_steps=9)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def stored(**given):
    return {"settings": shareable(vars(settings(**given)))}


def problems(**given):
    with contextlib.ExitStack() as held:
        return plan_run(given, Cluster(), held).problems


@pytest.mark.parametrize(
    "naming",
    [
        {"task": "tidy:main"},
        {"task": "old/outside.py:main"},
        {"architecture": "tidy:main"},
        {"architecture": "os:getcwd"},
        {"env": "tidy:Any-v0"},
        {"env": "GymV26Environment-v0", "env_kwargs": ("env_id=tidy:Any-v0",)},
        {"env": "CartPole-v1", "env_kwargs": ("a=1", "b={'c': ['tidy:main']}")},
    ],
)
def test_only_the_user_names_code(naming):
    state = {"settings": stored()["settings"] | naming}
    with pytest.raises(UserError, match=f"[aA]dd --{[*naming][-1].replace('_', '-')} "):
        inherited(state, {})
    assert (inherited(state, naming) | naming).items() >= naming.items()


def test_code_that_a_flag_displaces_or_that_lies_unused_is_not_passed_on():
    state = {"settings": stored()["settings"] | {"task": "a:b", "architecture": "tidy:main"}}
    assert "architecture" not in inherited(state, {"task": "a:b"})
    assert "task" not in inherited(state, {"architecture": "mlp"})
    with pytest.raises(UserError, match="--architecture tidy:main"):
        inherited(state, {"dataset": "mnist"})


def test_neither_command_calls_what_a_checkpoint_names(folder):
    (folder / "tidy.py").write_text(TRAP)
    state = checkpoint.load(path := lively_checkpoint(folder / "LRPilot-v0.dat", "LRPilot-v0"))
    state["settings"]["task"] = "tidy:main"
    checkpoint.save(state, path)
    for command in (f"lrpilot test {path}", "lrpilot train --load --save-model-dir ."):
        result = run(command, folder)
        assert (result.returncode, "add --task tidy:main" in result.stderr) == (2, True)
    assert not (folder / "ran").exists()


def test_numbers_are_passed_on_unless_they_are_secret():
    pairs = ("g=9.81", "shape=(2, 3)", "max_tokens=5", "slippery=false")
    assert inherited(stored(env="A-v0", env_kwargs=pairs), {})["env_kwargs"] == pairs
    pairs = ("api_key=123456", "hub=hf_abc", "login={'a': 'b'}")
    shown = stored(env="A-v0", env_kwargs=pairs)["settings"]["env_kwargs"]
    assert shown == ("api_key=<hidden>", "hub=<hidden>", "login=<hidden>")
    assert "real value" in problems(env="A-v0", env_kwargs=shown)[0]


def test_a_secret_and_the_folders_reach_no_file_even_in_a_traceback(folder):
    (folder / "service.py").write_text(SERVICE)
    flags = "--env service:Service-v0 --workers 1 --max-episodes 3 --test-episodes 1"
    result = run(f"main.py {flags} --env-kwargs token=s3cr3t colour=red side=2", folder)
    assert "<hidden> was refused" in read_records(folder, "event")[0]["message"]
    assert (
        "--env service:Service-v0 --env-kwargs 'token=<hidden>' colour=red side=2" in result.stdout
    )
    for path in folder.glob("[lt]*/Service*"):
        assert not any(str(text).encode() in path.read_bytes() for text in ("s3cr3t", folder, ROOT))


def test_free_text_loses_its_folders_and_nothing_else(folder):
    text = f'File "/home/ann/job.py", {folder}/data/x.csv, 3 episodes/h, https://a.org/b/c, a / b'
    assert scrubbed(text) == 'File ".../job.py", data/x.csv, 3 episodes/h, https://a.org/b/c, a / b'


@pytest.mark.parametrize("relative", [True, False])
def test_data_is_found_from_any_folder_though_no_absolute_path_is_stored(
    folder, monkeypatch, relative
):
    (table := folder / "rows.csv").touch()
    (folder / "job").mkdir()
    monkeypatch.chdir("job")
    given = {"dataset": "../rows.csv" if relative else str(table)}
    state, args = stored(**given), settings(**given)
    assert str(folder) not in str(state)
    keep_places(args)
    source = args.best_path.resolve()
    monkeypatch.chdir(folder)
    assert inherited(state, {}, source)["dataset"] == str(table)
    if not relative:
        with pytest.raises(UserError, match=r"trained on \.\.\./rows.csv. Add --dataset"):
            inherited(state, {}, folder / "a copy.dat")


def test_the_advice_after_loading_from_another_folder_goes_on_from_the_new_one(folder):
    (folder / "A").mkdir()
    shutil.copy(ROOT / "tests/files/checkpoint-format-1.dat", folder / "A/CartPole-v1.dat")
    given = {"env": "CartPole-v1", "load": True, "load_model_dir": "A", "save_model_dir": "B"}
    flags = "--env CartPole-v1 --workers 1 --max-episodes 4 --test-episodes 1 --overwrite"
    first = run(f"main.py {flags} --load --load-model-dir A --save-model-dir B", folder)
    before = checkpoint.load("B/CartPole-v1.dat")["episodes"]
    (refusal,) = problems(**given)
    assert "Leave out --load-model-dir to resume it" in refusal
    assert "--overwrite" not in refusal
    follow(first.stdout, "resume", folder)
    assert checkpoint.load("B/CartPole-v1.dat")["episodes"] >= before + 4


def test_another_learner_gets_its_own_preset_and_the_same_keeps_what_was_chosen():
    state = stored(controls="level", lr=0.5)
    assert inherited(state, {})["lr"] == 0.5
    assert settings(**inherited(state, flags := {"controls": "all"}) | flags).group_size == 2
    assert settings(**inherited(state, flags := {"num_steps": 3}) | flags).learner == "rollouts"
    fresh = {"settings": state["settings"] | {"controls": "all", "noise": "fresh"}}
    assert settings(**inherited(fresh, {})).betas == (0.3, 0.99)
