"""NumPy archives in the usual spellings."""

import io
import os
import zipfile
from contextlib import suppress

import numpy as np
import pytest

from lrpilot.data.npz import read_npz
from lrpilot.errors import UserError

X = np.random.default_rng(0).integers(0, 256, (12, 3, 6, 8), np.uint8)
Y = np.arange(12) % 3
WORDS = np.array(["ant", "bee", "éft"])


@pytest.fixture
def read(tmp_path):
    def save_and_read(**arrays):
        np.savez(tmp_path / "d.npz", **arrays)
        return read_npz(tmp_path / "d.npz")

    return save_and_read


@pytest.mark.parametrize(
    "keys", ["x y", "X Y", "images labels", "data target", "features label", "arr_0 arr_1"]
)
def test_key_names(read, keys):
    (part,) = read(**dict(zip(keys.split(), (X, Y), strict=True))).parts.values()
    np.testing.assert_array_equal(part.x, X)
    np.testing.assert_array_equal(part.y, Y)


@pytest.mark.parametrize("keys", ["x_{} y_{}", "{}_images {}_labels", "{}X {}Y"])
def test_parts(read, keys):
    rows = {"train": slice(6), "valid": slice(6, 10), "test": slice(10, 12)}
    arrays = {
        key.format(part): array[chosen]
        for part, chosen in rows.items()
        for key, array in zip(keys.split(), (X, Y), strict=True)
    }
    for (name, part), chosen in zip(read(**arrays).parts.items(), rows.values(), strict=True):
        np.testing.assert_array_equal(part.x, X[chosen], name)
        np.testing.assert_array_equal(part.y, Y[chosen], name)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("x", [X.astype(">i4"), X.astype(float), X / 255, X / np.float32(255)])
def test_channels_first_or_last_as_bytes_or_floats(read, x, axes):
    loaded = read(x=x.transpose(axes), y=Y).parts["train"].x
    assert loaded.dtype == np.uint8
    np.testing.assert_array_equal(loaded, X)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [((6, 8), (1, 6, 8)), ((784,), (1, 28, 28)), ((16,), (16,)), ((9, 9, 7), (7, 9, 9))],
)
def test_shapes(read, stored, expected):
    assert read(x=np.resize(X, (12, *stored)), y=Y).parts["train"].x.shape[1:] == expected


@pytest.mark.parametrize("x", [X / 100 - 1, X * 1e-9, X.astype(np.uint16) * 9])
def test_other_values_are_kept_as_float32(read, x):
    loaded = read(x=x, y=Y).parts["train"].x
    assert loaded.dtype == np.float32
    np.testing.assert_array_equal(loaded, x.astype(np.float32))


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (Y + 1, "1 2 3"),
        (Y[:, None] - 1.0, "-1 0 1"),
        ((Y + 9).astype(str), "9 10 11"),
        (np.eye(3)[Y], "0 1 2"),
        (WORDS[Y], "ant bee éft"),
        (WORDS[Y].astype(object), "ant bee éft"),
        (np.char.encode(WORDS[Y]), "ant bee éft"),
    ],
)
def test_labels(read, y, classes):
    corpus = read(x=X, y=y)
    np.testing.assert_array_equal(corpus.parts["train"].y, Y)
    assert corpus.classes == tuple(classes.split())


def test_class_names_are_taken_from_the_archive(read):
    assert read(x=X, y=Y + 1, class_names=WORDS).classes == tuple(WORDS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data": X}, r"\['x', 'data'\] could be"),
        ({"x_test": X}, "none their labels"),
        ({"y": Y[:5]}, "one entry for each example"),
        ({"y": Y + 0.5}, "0.5, which is not a class"),
        ({"y": np.where(Y, Y, np.nan)}, "nan, which is not a class"),
        ({"y": np.ones((12, 3))}, "not one-hot"),
        ({"y": np.array(["cat", "Cat", "dog"])[Y]}, "differ only in case"),
        ({"x": np.ones((30, 2)), "y": np.arange(30)}, "look like identifiers"),
        ({"x": X[:, :, :, :3]}, "first or last"),
        ({"x": X.astype(str)}, "Give numbers"),
        ({"x": np.where(Y == 2, np.inf, Y)}, "example 2 .* infinite"),
        ({"x_test": X, "y_test": Y + 1}, "label '3', which no training"),
        ({"x_test": X[..., :7], "y_test": Y}, "differ in shape"),
        ({"x_test": X / 255, "y_test": Y}, "Scale them all"),
    ],
)
def test_unclear_or_wrong_content_is_refused(read, arrays, message):
    with pytest.raises(UserError, match=message):
        read(**{"x": X, "y": Y} | arrays)


@pytest.mark.parametrize(
    ("stored", "read_as"),
    [("eval", "val"), ("eval test", "val test"), ("val eval", "val test"), ("holdout", "test")],
)
def test_other_names_of_parts(read, stored, read_as):
    arrays = {}
    for size, part in enumerate(stored.split(), 3):
        arrays |= {f"x_{part}": X[:size], f"y_{part}": Y[:size]}
    sizes = {name: len(part.y) for name, part in read(x=X, y=Y, **arrays).parts.items()}
    assert sizes == {"train": 12} | {part: size for size, part in enumerate(read_as.split(), 3)}


def test_arrays_that_are_not_used_are_named(read):
    corpus = read(x=X, y=Y, x_extra=X, classes=WORDS[:2])
    assert corpus.notes == {"Arrays": "'x', 'y' as train", "Left out": "'x_extra', 'classes'"}


@pytest.mark.parametrize("width", [784, 10])
def test_flat_parts_must_share_a_scale(read, width):
    x = np.resize(X, (12, width))
    with pytest.raises(UserError, match="Scale them all"):
        read(x_train=x / 255, y_train=Y, x_test=x, y_test=Y)
    outlier = x.astype(float)
    outlier[0, 0] = 1e6
    assert read(x_train=outlier, y_train=Y, x_test=x, y_test=Y).parts["train"].x[0, 0] == 1e6


@pytest.mark.parametrize("as_labels", [True, False])
def test_names_in_bytes_need_their_encoding(tmp_path, as_labels):
    names = np.char.encode(["кит", "кот", "пёс"], "cp1251")
    np.savez(
        tmp_path / "d.npz", x=X, **({"y": names[Y]} if as_labels else {"y": Y, "classes": names})
    )
    with pytest.raises(UserError, match="--encoding"):
        read_npz(tmp_path / "d.npz")
    assert read_npz(tmp_path / "d.npz", "cp1251").classes == ("кит", "кот", "пёс")


def test_an_object_array_cannot_run_code(read, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(UserError, match="asks to run"):
        read(x=X, y=np.array([Call()] * 12))
    assert not (tmp_path / "ran").exists()


def test_a_huge_array_is_refused_from_its_header(tmp_path):
    header = io.BytesIO()
    description = {"descr": "|u1", "fortran_order": False, "shape": (2**20, 2**20)}
    np.lib.format.write_array_header_1_0(header, description)
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", header.getvalue())
    with pytest.raises(UserError, match="limit is 8 GiB"):
        read_npz(tmp_path / "d.npz")


def test_a_damaged_shape_in_a_large_array_is_refused(tmp_path):
    path = tmp_path / "d.npz"
    np.savez(path, x=np.ones((12, 900)), y=Y)
    path.write_bytes(path.read_bytes().replace(b"(12, 900)", b"(12, 100)"))
    with pytest.raises(UserError, match="'x' is damaged"):
        read_npz(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_random_damage_is_refused_or_harmless(tmp_path, save):
    path, rng = tmp_path / "d.npz", np.random.default_rng(0)
    save(path, x=X[:, 0, 0], y=WORDS[Y].astype(object))
    whole = path.read_bytes()
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] ^= int(rng.integers(1, 256))
        path.write_bytes(damaged if rng.random() < 0.9 else whole[: rng.integers(len(whole))])
        with suppress(UserError):
            part = read_npz(path).parts["train"]
            assert (part.x.tolist(), part.y.tolist()) == (X[:, 0, 0].tolist(), Y.tolist())
