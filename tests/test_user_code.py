"""Users' files, and the habits of the code in them."""

import argparse
import itertools
import multiprocessing
import pickle
import random
import sys
from importlib.machinery import PathFinder

import gymnasium
import numpy as np
import pytest
import torch
from own_tasks import changed, mse, network, points
from torch import manual_seed, nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

from lrpilot.envs import PILOT
from lrpilot.errors import UserError
from lrpilot.tasks import sources
from lrpilot.tasks.blame import is_users_file
from lrpilot.tasks.user_code import load_function, trainer_modules_kept, users_source


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into a working folder, and forgets their modules afterwards."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.chdir(tmp_path)
    before = set(sys.modules)
    with trainer_modules_kept():
        yield write
        for name in set(sys.modules) - before:
            if str(tmp_path) in repr(sys.modules[name].__spec__):
                del sys.modules[name]


def job(imports):
    return f"{imports}\nclass Net: pass\ndef mine(): return VALUE, Net()\n"


def test_files_of_one_name_each_get_their_own_neighbours(write):
    for i in (1, 2):
        write({f"e{i}/job.py": job("from model import VALUE")})
        write({f"e{i}/model.py": "from utils.numbers import VALUE"})
        write({f"e{i}/utils/numbers.py": f"VALUE = {i}"})
    for i in (1, 2, 1):
        value, net = load_function(f"e{i}/job.py:mine")()
        assert value == i
        assert type(pickle.loads(pickle.dumps(net))) is type(net)
        assert f"VALUE = {i}".encode() in users_source()


@pytest.mark.parametrize("packaged", [False, True])
@pytest.mark.parametrize(
    ("path", "imports"),
    [
        ("pkg/rel.py", "from .near import VALUE"),
        ("pkg/deep/rel.py", "from ..near import VALUE"),
        ("pkg/absolute.py", "from pkg.near import VALUE"),
        ("pkg/sibling.py", "from near import VALUE"),
        ("my.task.py", "VALUE = 7"),
        ("run.1/my-task.py", "from .near import VALUE"),
        ("pkg/random.py", "import random\nfrom near import VALUE\nrandom.Random()"),
        ("pkg/torch.py", "import torch\nVALUE = int(torch.tensor(7))"),
        ("train.py", "from pkg.near import VALUE"),
    ],
)
def test_a_path_names_that_file(path, imports, packaged, write):
    write({path: job(imports), "pkg/near.py": "VALUE = 7", "run.1/near.py": "VALUE = 7"})
    write({"pkg/__init__.py": ""} if packaged else {})
    assert load_function(f"{path}:mine")()[0] == 7
    for library in ("random", "torch"):  # as a spawned process would look for them
        assert not is_users_file(PathFinder.find_spec(library).origin)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("argparse.ArgumentParser().parse_args()", r"command line at job.py:2\. Move.*__main__"),
        ("sys.exit(0)", r"exits at job.py:2\. Move.*__main__"),
        ("def mine(): sys.exit(0)", "exits at job.py:2"),
        ("import absent", "job.py:2: ModuleNotFoundError: No module named 'absent'$"),
        ("def mine(:", r"SyntaxError.*job.py, line 2"),
    ],
)
@pytest.mark.parametrize("spec", ["job:mine", "job.py:mine"])
def test_a_script_gets_one_message(spec, text, message, write, monkeypatch, capsys):
    write({"job.py": f"import argparse, sys\n{text}\n"})
    monkeypatch.setattr(sys, "argv", ["main.py", "--task", spec])
    with pytest.raises(UserError, match=message):
        gymnasium.make(PILOT, task=spec)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("part", ["model", "optimizer", "loss", "train", "val"])
def test_no_part_of_a_task_ends_the_process(part):
    with pytest.raises(UserError, match=rf"{part}.* at test_user_code.py:\d+"):
        gymnasium.make(PILOT, task=changed(**{part: lambda *given: sys.exit(0)}))


def test_a_model_that_reads_the_command_line_gets_the_cure(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["main.py", "--task", "job:mine"])
    task = changed(model=lambda: argparse.ArgumentParser().parse_args())
    with pytest.raises(UserError, match=r"model\(\): it reads.*parse_args\(\[\]\)"):
        gymnasium.make(PILOT, task=task)
    assert not capsys.readouterr().err


def final_loss(env, seed):
    env.reset(seed=seed)
    return env.step(np.zeros(1))[4]["val_loss"]


def drawn_by(draw):
    model = nn.Linear(8, 1, bias=False)
    model.weight.data = torch.tensor([[draw() for _ in range(8)]])
    return model


def seeded_batches():
    torch.manual_seed(0)
    return iter([(torch.randn(8, 8), torch.randn(8, 1)) for _ in range(3)])


FIXED = network().state_dict()


def pretrained():
    model = network()
    model.load_state_dict(FIXED)
    return model


@pytest.mark.parametrize(
    "parts",
    [
        {"model": lambda: (torch.manual_seed(0), nn.Linear(8, 1))[1]},
        {"model": lambda: (manual_seed(0), nn.Linear(8, 1))[1]},
        {"model": lambda: (np.random.seed(0), drawn_by(np.random.rand))[1]},
        {"model": lambda: (random.seed(0), drawn_by(random.random))[1]},
        {"model": pretrained, "train": seeded_batches},  # only the dropout can differ
        {"model": pretrained, "optimizer": lambda g: (manual_seed(0), torch.optim.Adam(g))[1]},
        {"loss": lambda model, batch: (torch.manual_seed(0), mse(model, batch))[1]},
    ],
)
def test_seeds_differ_though_the_users_code_sets_its_own(parts):
    task = changed(**{"train": [points(16, 0)], "steps": 6} | parts)
    env = gymnasium.make(PILOT, task=task, max_steps=1, initial_lr=0.01)
    before = torch.get_rng_state()
    first, *others, again = (final_loss(env, seed) for seed in (0, 1, 2, 0))
    assert first == again
    assert len({first, *others}) == 3
    assert torch.equal(torch.get_rng_state(), before)


def test_data_that_a_loader_seeds_stays_the_same():
    task = changed(train=seeded_batches)
    with task.randomness(3).active():
        seen = [(batch[0], torch.rand(1)) for batch in itertools.islice(task.batches(3), 6)]
    with torch.random.fork_rng(devices=[]):
        torch.testing.assert_close([x for x, _ in seen], [x for x, _ in seeded_batches()] * 2)


def value_of(model, batch):
    return batch.mean() + 0 * model[0].bias.sum()


def test_a_finite_stream_is_scored_whole_and_an_endless_one_says_so():
    values = [torch.full((1,), 0.1)] * 200 + [torch.full((1,), 1.1)] * 200
    finite = changed(val=lambda: iter(values), loss=value_of)
    endless = changed(val=lambda: itertools.cycle(values), loss=value_of)
    assert finite.score(network(), "val").loss == pytest.approx(0.6)
    assert endless.score(network(), "test").loss == pytest.approx(0.1)
    assert not finite.notes
    assert "val does not seem to end, so its first 200 batches" in endless.notes[0]


@pytest.mark.parametrize("opened", [list, iter, lambda batches: DataLoader(batches, None)])
def test_a_function_that_returns_a_length_is_scored_whole_however_long(opened, monkeypatch):
    monkeypatch.setattr(sources, "_MOST_BATCHES", 10)
    monkeypatch.setattr(sources, "_MOST_EXAMPLES", 10)
    task = changed(val=lambda: opened(list(torch.arange(401.0).split(1))), loss=value_of)
    assert task.score(network(), "val").loss == 200


ROWS = torch.arange(20.0)


@pytest.mark.parametrize(
    "val",
    [
        DataLoader(ROWS, 20, shuffle=True),
        DataLoader(torch.arange(50.0), 8, sampler=SubsetRandomSampler(range(20))),
        list(ROWS.split(3)),
        lambda: iter(ROWS[torch.randperm(20)].split(3)),
        [ROWS],
    ],
)
def test_half_of_val_stands_in_for_a_missing_test(val):
    task = changed(val=val).with_test()
    halves = []
    for part in ("val", "test"):
        with task.randomness(0).active():
            halves.append(torch.cat(list(task.held_out(part))).tolist())
    assert sorted(halves[0] + halves[1]) == ROWS.tolist()
    assert min(map(len, halves)) >= 9
    assert task.with_test() is task


def test_one_example_cannot_be_split():
    with pytest.raises(UserError, match="Give the Task a `test`"):
        changed(val=[points(1, 0)]).with_test()


class Torn(Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, i):
        if i == 300:
            raise KeyError("no such picture")
        return torch.ones(8), torch.ones(1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_raises_late_gets_one_line(workers):
    task = changed(train=DataLoader(Torn(), 16, num_workers=workers), name="mine")
    line = Torn.__getitem__.__code__.co_firstlineno + 2
    with gymnasium.make(PILOT, task=task, max_steps=1) as env, pytest.raises(UserError) as caught:
        final_loss(env, 0)
    expected = f"mine: train fails at test_user_code.py:{line}: KeyError: 'no such picture'"
    assert str(caught.value) == expected


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loaders_workers_end_with_the_episode_or_the_environment(persistent):
    data, before = TensorDataset(*points(200, 0)), set(multiprocessing.active_children())
    loader = DataLoader(data, 8, num_workers=1, persistent_workers=persistent)
    env = gymnasium.make(PILOT, task=changed(train=loader, steps=8), max_steps=2)
    for end in (lambda: env.step(np.zeros(1)), env.close):
        final_loss(env, 0)
        assert set(multiprocessing.active_children()) > before
        end()
        assert set(multiprocessing.active_children()) == before
