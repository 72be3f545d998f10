"""The shipped sample, the splits and the cache."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import warm
from hypothesis import given, settings
from hypothesis import strategies as st

from lrpilot.data import cache, load_splits, loading, mini, table
from lrpilot.data.splitting import moments, stratified_order
from lrpilot.errors import UserError
from lrpilot.files import atomic_write, write_atomically


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LRPILOT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def sorted_table(tmp_path):
    """200 rows sorted by class, in the ratio 6:3:1. The first column numbers them."""
    y = np.repeat([0, 1, 2], [120, 60, 20])
    np.savez(tmp_path / "sorted.npz", x=np.stack([np.arange(200), y], 1), y=y)
    return str(tmp_path / "sorted.npz")


def test_the_shipped_sample_is_small_balanced_and_upright():
    data = load_splits()
    assert mini.PATH.stat().st_size <= 4_000_000
    assert "Zalando" in mini.PATH.with_name("LICENSE").read_text()
    for part, per_class in [(data.train, 900), (data.val, 100), (data.test, 100)]:
        assert np.bincount(part.y).tolist() == [per_class] * 10
        assert part.x.shape[1:] == (1, 28, 28)
        assert (part.x.dtype, part.y.dtype) == (np.uint8, np.int64)
        assert part.x.flags.c_contiguous
    trousers = data.test.x[data.test.y == data.classes.index("Trouser")]
    assert trousers[..., :5].mean() < 5 < trousers[..., :5, :].mean()


def test_sorted_data_is_shuffled_and_split_fairly_with_no_overlap(sorted_table):
    data = load_splits(sorted_table, val_size=30)
    parts = (data.train, data.val, data.test)
    assert [len(part.y) for part in parts] == [130, 30, 40]
    assert sorted(np.concatenate([part.x[:, 0] for part in parts])) == list(range(200))
    for part in parts:
        assert (part.x[:, 1] == part.y).all()
        assert np.abs(np.bincount(part.y) - len(part.y) * np.array([0.6, 0.3, 0.1])).max() <= 1
        assert abs(np.corrcoef(part.x[:, 0], np.arange(len(part.y)))[0, 1]) < 0.4


def test_statistics_are_those_of_the_training_part_for_each_val_size(sorted_table):
    for val_size, expected in [(None, 32), (100, 100)]:
        data = load_splits(sorted_table, val_size=val_size)
        assert len(data.val.y) == expected
        np.testing.assert_allclose(data.mean, data.train.x.mean(0), rtol=1e-5)
        np.testing.assert_allclose(data.std, data.train.x.std(0), rtol=1e-5)


def test_statistics_survive_constant_and_far_off_columns():
    x = np.array([[0.1, 1e7], [0.1, 1e7 + 2]] * 400_000, np.float32)
    assert moments(x)["mean"].tolist() == [np.float32(0.1), 1e7 + 1]
    assert moments(x)["std"].tolist() == [1, 1]
    with pytest.raises(UserError, match="identical"):
        moments(x[:, :1])


def test_splits_neither_use_nor_disturb_the_global_generator(sorted_table, tmp_path, monkeypatch):
    loaded = []
    for seed in (1, 2):
        monkeypatch.setenv("LRPILOT_CACHE", str(tmp_path / str(seed)))
        np.random.seed(seed)
        loaded.append(load_splits(sorted_table).train.x)
        assert np.random.rand() == np.random.RandomState(seed).rand()
    np.testing.assert_array_equal(*loaded)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 60), min_size=2, max_size=6))
def test_the_order_is_a_permutation_that_keeps_every_class_for_training(counts):
    y = np.repeat(np.arange(len(counts)), counts)
    order = stratified_order(y)
    assert sorted(order) == list(range(len(y)))
    assert sorted(y[order][-len(counts) :]) == list(range(len(counts)))


@pytest.mark.parametrize(
    ("val_size", "message"), [(0, "at least 1"), (0.2, "whole number"), (158, "only 157 training")]
)
def test_an_impossible_val_size_is_refused(sorted_table, val_size, message):
    with pytest.raises(UserError, match=message):
        load_splits(sorted_table, val_size=val_size)


@pytest.mark.parametrize(
    ("name", "message"),
    [("CIFAR-10", "Did you mean 'cifar10'"), ("a.zip", "unpack"), ("a.xlsx", r"\.npz or a \.csv")],
)
def test_unknown_names_and_kinds_say_what_to_give(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    Path("a.zip").touch()
    Path("a.xlsx").touch()
    with pytest.raises(UserError, match=message):
        load_splits(name)


def test_writing_to_loaded_data_does_not_reach_the_cache(sorted_table):
    load_splits(sorted_table).train.x[:] = -1
    assert load_splits(sorted_table).train.x.min() == 0


def test_simultaneous_callers_build_once():
    builds = []

    def build():
        builds.append(1)
        return {"a": np.arange(100_000)}

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: cache.cached("id", "stamp", build), range(4)))
    assert len(builds) == 1
    assert [result["a"][-1] for result in results] == [99_999] * 4


@pytest.mark.parametrize("keep", [0, 20, 500])
def test_a_truncated_entry_is_rebuilt(keep):
    cache.cached("id", "stamp", lambda: {"a": np.zeros(100)})
    os.truncate(next(cache.cache_dir().glob("*.arrays")), keep)
    assert cache.cached("id", "stamp", lambda: {"a": np.ones(100)})["a"].all()


def test_an_unwritable_cache_only_warns(sorted_table, monkeypatch):
    expected = load_splits(sorted_table)
    monkeypatch.setenv("LRPILOT_CACHE", f"{sorted_table}/below-a-file")  # stops root too
    with pytest.warns(UserWarning, match="LRPILOT_CACHE"):
        data = load_splits(sorted_table)
    np.testing.assert_array_equal(data.train.x, expected.train.x)
    assert data.train.x.flags.writeable


def test_a_full_disk_leaves_no_partial_entry(monkeypatch):
    def full(_descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(UserWarning, match="No space"):
        assert cache.cached("id", "stamp", lambda: {"a": np.ones(3)})["a"].sum() == 3
    assert {path.suffix for path in cache.cache_dir().iterdir()} <= {".lock"}


def test_the_summary_says_what_was_understood_and_survives_the_cache(tmp_path, monkeypatch):
    rows = "".join(f"{i},{i % 2},{i % 3},{i * 7 % 30}\n" for i in range(30))
    (tmp_path / "t.csv").write_text("Passengers\nPassengerId,survived,class,age\n" + rows)
    first = load_splits(tmp_path / "t.csv", label_column="survived")
    assert first.summary.splitlines() == [
        "Parts: 20 train, 4 val (cut from train), 6 test (cut from train); rows of length 2",
        "2 classes: '0', '1'",
        "Label: column 2 ('survived')",
        "Features: 'class', 'age'",
        "Left out, as row numbers or identifiers: column 1 ('PassengerId')",
        "Left out, as titles: line 1",
    ]
    monkeypatch.delattr(table, "Sheet")
    assert load_splits(tmp_path / "t.csv", label_column="survived").summary == first.summary


def test_each_label_column_and_encoding_has_its_own_cache_entry(tmp_path):
    path = tmp_path / "t.csv"
    path.write_bytes(b"a,b,c\n" + b"".join(b"%d,%d,%d\n" % (i, i % 2, i % 3) for i in range(30)))
    for column, means in [("b", 1), ("c", 0.5)]:
        data = load_splits(path, label_column=column)
        assert len(data.classes) == {"b": 2, "c": 3}[column]
        assert data.mean[1] == pytest.approx(means, abs=0.2)
    path.write_bytes(b"a,label\n" + b"".join(b"%d,%c\n" % (i, 0xE9 + i % 2) for i in range(30)))
    assert load_splits(path, encoding="cp1252").classes == ("é", "ê")
    assert load_splits(path, encoding="cp1251").classes == ("й", "к")


def test_each_choice_of_columns_has_its_own_cache_entry(tmp_path):
    path = tmp_path / "Unicode text.txt"
    path.write_text(
        "a\tb\tlabel\n" + "".join(f"{i % 3}\t{i % 5}\t{i % 2}\n" for i in range(30)), "utf-16"
    )
    for options, features in [
        ({}, "'a', 'b'"),
        ({"columns": "a"}, "'a'"),
        ({"drop_columns": "a"}, "'b'"),
        ({"columns": [2]}, "'b'"),
        ({"drop_columns": 2}, "'a'"),
    ]:
        assert load_splits(path, **options).summary.endswith(f"Features: {features}")


def test_an_entry_of_an_earlier_reader_is_replaced(sorted_table, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cache, "FORMAT", 2)
        patch.setattr(loading, "read_npz", lambda *_: mini.source().read())
        assert len(load_splits(sorted_table).classes) == 10
    assert len(load_splits(sorted_table).classes) == 3


@pytest.mark.skipif(os.name != "posix", reason="file modes")
def test_the_cache_is_private(sorted_table, tmp_path, monkeypatch):
    monkeypatch.delenv("LRPILOT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.cache_dir().mkdir(0o755)
    load_splits(sorted_table)
    assert cache.cache_dir().stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in cache.cache_dir().glob("*.arrays")} == {0o600}


def test_a_relative_path_stays_relative(sorted_table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = load_splits("sorted.npz")
    assert data.name == "sorted.npz"
    assert str(tmp_path) not in data.summary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoding": "klingon"}, "--encoding 'klingon'"),
        ({"encoding": "hex"}, "not a text encoding"),
        ({"label_column": "y"}, "Leave out --label-column"),
        ({"columns": "a", "drop_columns": "b"}, "Leave out --columns and --drop-columns"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(sorted_table, options, message):
    with pytest.raises(UserError, match=message):
        load_splits(sorted_table, **options)


def test_an_interrupted_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    def write_half():
        with atomic_write(tmp_path / "f") as file:
            file.write(b"half")
            raise KeyboardInterrupt

    write_atomically(tmp_path / "f", b"whole")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"f": b"whole"}


def test_the_default_data_set_loads_no_heavy_library():
    code = (
        "import sys, lrpilot.data; lrpilot.data.load_splits();"
        "print({'torch', 'torchvision', 'PIL', 'chardet', 'scipy', 'tqdm'} & sys.modules.keys())"
    )
    with warm.cold():
        output = subprocess.check_output(
            [sys.executable, "-c", code], cwd=Path(__file__).parents[2]
        )
    assert output.strip() == b"set()"
