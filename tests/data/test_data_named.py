"""CIFAR and IDX files in miniature, their archives, and downloads from a local server."""

import dataclasses
import gzip
import hashlib
import http.server
import io
import os
import pickle
import shutil
import struct
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lrpilot.data import download, limits, load_splits, named
from lrpilot.data.idx import parse_idx
from lrpilot.data.unpickle import as_array, load_plain
from lrpilot.errors import UserError

Y = np.arange(20, dtype=np.uint8) % 10
NAMES = [f"class_{i}" for i in range(10)]


@pytest.fixture(autouse=True)
def _private_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("LRPILOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def images(y, shape):
    """Each pixel depends on its label and on its place, so any mix-up shows."""
    return ((np.arange(np.prod(shape)) % 241)[None] + y[:, None]).astype("u1").reshape(-1, *shape)


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def idx_files(y=Y):
    contents = {"images-idx3": idx(images(y, (28, 28))), "labels-idx1": idx(y)}
    return {f"{p}-{kind}-ubyte": data for p in ("train", "t10k") for kind, data in contents.items()}


def cifar_files(dataset, binary):
    x, fine = images(Y, (3072,)), "fine_" * (dataset == "cifar100")
    batches = ["train", "test"] if fine else [f"data_batch_{i}" for i in "12345"] + ["test_batch"]
    if binary:
        records = np.column_stack([9 - Y, Y, x] if fine else [Y, x]).tobytes()
        meta = "fine_label_names.txt" if fine else "batches.meta.txt"
        return {f"{b}.bin": records for b in batches} | {meta: "\n".join(NAMES).encode() + b"\n\n"}
    batch = pickle.dumps({"data": x, f"{fine}labels": Y.tolist()}, protocol=2)
    meta = pickle.dumps({f"{fine}label_names": NAMES})
    return dict.fromkeys(batches, batch) | {"meta" if fine else "batches.meta": meta}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)


def tarred(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def assert_right(data, shape, training):
    assert (len(data.train.y) + len(data.val.y), len(data.test.y)) == (training, 20)
    for part in (data.train, data.val, data.test):
        np.testing.assert_array_equal(part.x, images(part.y, shape))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(("dataset", "training"), [("cifar10", 100), ("cifar100", 20)])
def test_cifar(tmp_path, dataset, training, binary, packed):
    for name, stem in [("cifar10", "cifar-10"), ("cifar100", "cifar-100")]:
        files = cifar_files(name, binary)
        if packed:
            write(tmp_path / "data", {f"{stem}-binary.tar.gz": tarred(files)})
        else:
            write(tmp_path / "data" / f"{stem}-batches", files)
    data = load_splits(dataset)
    assert_right(data, (3, 32, 32), training)
    assert data.classes == tuple(NAMES)


@pytest.mark.parametrize("folder", ["", "MNIST/raw", "mnist"])
@pytest.mark.parametrize("style", ["plain", "gzipped", "dotted", "unpacked but named .gz"])
def test_idx(tmp_path, folder, style):
    for name, data in idx_files().items():
        name = name.replace("-idx", ".idx") if style == "dotted" else name
        name += ".gz" * ("gz" in style)
        write(tmp_path / folder, {name: gzip.compress(data) if style == "gzipped" else data})
    assert_right(load_splits("mnist", tmp_path), (1, 28, 28), 20)


def test_cifar_class_names_need_their_encoding(tmp_path):
    names = {"batches.meta.txt": "\n".join(["кот", *NAMES[1:]]).encode("cp1251")}
    write(tmp_path / "data", cifar_files("cifar10", True) | names)
    with pytest.raises(UserError, match="--encoding"):
        load_splits("cifar10")
    assert load_splits("cifar10", encoding="cp1251").classes == ("кот", *NAMES[1:])


def test_gzipped_idx_inside_a_zip(tmp_path):
    write(tmp_path / "src/in", {f"{k}.gz": gzip.compress(v) for k, v in idx_files().items()})
    shutil.make_archive(str(tmp_path / "data/Fashion-MNIST"), "zip", tmp_path / "src")
    assert_right(load_splits("fashion-mnist"), (1, 28, 28), 20)


def test_fashion_mnist_is_never_taken_for_mnist(tmp_path):
    files = idx_files(np.array([9, 0, 0, 3, 0, 2, 7, 2, *Y], np.uint8))
    write(tmp_path / "data/FashionMNIST/raw", files)
    with pytest.raises(UserError, match="not found"):
        load_splits("mnist")
    write(tmp_path / "data", files)
    with pytest.raises(UserError, match="those of 'fashion-mnist'"):
        load_splits("mnist")


def test_missing_data_says_what_where_and_how(tmp_path):
    write(tmp_path / "data", {"data_batch_1": b""})
    with pytest.raises(UserError) as caught:
        load_splits("cifar10")
    for text in [str(tmp_path / "data"), "test_batch.bin", "only data_batch_1", "--download"]:
        assert text in str(caught.value)


@pytest.mark.parametrize(
    ("binary", "name", "damage", "message"),
    [
        (True, "test_batch.bin", lambda data: data[:-1], "multiple of 3073"),
        (True, "test_batch.bin", lambda data: b"\x0a" + data[1:], "not among the 10"),
        (True, "test_batch.bin", lambda data: b"", "32x32"),
        (False, "data_batch_3", lambda data: data[:999], "damaged"),
        (False, "data_batch_3", lambda data: pickle.dumps([1]), "no 'data'"),
    ],
)
def test_a_damaged_cifar_file_is_named(tmp_path, binary, name, damage, message):
    files = cifar_files("cifar10", binary)
    write(tmp_path / "data", files | {name: damage(files[name])})
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_splits("cifar10")


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:-8] + bytes(8)])
def test_a_damaged_archive_is_named(tmp_path, damage):
    write(tmp_path / "data", {"mnist.tgz": damage(tarred(idx_files()))})
    with pytest.raises(UserError, match=r"mnist\.tgz is damaged"):
        load_splits("mnist")


def test_an_archive_writes_nothing_and_cannot_unpack_without_bound(tmp_path, monkeypatch):
    files = {f"../{name}": data for name, data in idx_files().items()}
    write(tmp_path / "data", {"mnist.tar.gz": tarred(files | {str(tmp_path / "out"): b"x"})})
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_MEMBER_BYTES", 10_000)
        with pytest.raises(UserError, match="unpacks to over"):
            load_splits("mnist")
    assert_right(load_splits("mnist"), (1, 28, 28), 20)
    assert {path.name for path in tmp_path.iterdir()} == {"cache", "data"}
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["mnist.tar.gz"]


def test_a_pickle_cannot_run_code(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write(tmp_path / "data", cifar_files("cifar10", False) | {"test_batch": pickle.dumps(Call())})
    with pytest.raises(UserError, match=r"asks to run \w+\.mkdir"):
        load_splits("cifar10")
    assert not (tmp_path / "ran").exists()


def test_arrays_pickled_by_python_2_as_the_official_files_were():
    data = (
        b"\x80\x02cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x02K\x02\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x04\x00\x7f\x80\xfftb."
    )
    assert as_array(load_plain(data, "f"), "f").tolist() == [[0, 127], [128, 255]]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_pickled_by_python_3(protocol):
    grid = np.arange(6).reshape(2, 3)
    for value in [grid.astype(">f4"), grid.T, grid.astype(object), list(grid[0])]:
        loaded = as_array(load_plain(pickle.dumps(value, protocol), "f"), "f")
        np.testing.assert_array_equal(loaded, value)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.tuples(*[st.integers(1, 4)] * 3), st.integers(0, 15), st.integers(1, 255))
def test_idx_round_trips_and_any_change_of_header_or_length_is_refused(shape, place, flip):
    array = np.random.default_rng(flip).integers(0, 256, shape, np.uint8)
    data = idx(array)
    np.testing.assert_array_equal(parse_idx(data, "f", 3), array)
    flipped = data[:place] + bytes([data[place] ^ flip]) + data[place + 1 :]
    for damaged in (flipped, data[: flip % len(data)], data + b"\0"):
        with pytest.raises(UserError):
            parse_idx(damaged, "f", 3)


@pytest.fixture
def server(monkeypatch):
    """Stands in for CIFAR-10's home. Set `fault` to make it misbehave."""
    body, finished = tarred(cifar_files("cifar10", False)), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            httpd.requests += 1
            self.send_response(404 if httpd.fault == "gone" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if httpd.fault == "silent":
                finished.wait(5)
            with suppress(OSError):
                self.wfile.write(body[:100] if httpd.fault == "cut" else body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.requests, httpd.fault = 0, None
        entry = dataclasses.replace(
            named.CATALOGUE["cifar10"],
            url=f"http://127.0.0.1:{httpd.server_port}/",
            checksums={"cifar-10-python.tar.gz": hashlib.md5(body).hexdigest()},
        )
        monkeypatch.setitem(named.CATALOGUE, "cifar10", entry)
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield httpd
        finished.set()
        httpd.shutdown()


def test_a_download_happens_only_on_request_and_only_once(server):
    with pytest.raises(UserError, match="--download"):
        load_splits("cifar10")
    assert server.requests == 0
    with ThreadPoolExecutor(3) as pool:
        for data in pool.map(lambda _: load_splits("cifar10", download=True), range(3)):
            assert_right(data, (3, 32, 32), 100)
    assert server.requests == 1


@pytest.mark.parametrize(
    ("fault", "message"), [("gone", "Not Found"), ("cut", "checksum"), ("silent", "timed out")]
)
def test_a_failed_download_leaves_nothing_and_can_be_retried(server, tmp_path, fault, message):
    server.fault = fault
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(download, "TIMEOUT", 0.2 if fault == "silent" else 30)
        with pytest.raises(UserError, match=message):
            load_splits("cifar10", download=True)
    assert {path.suffix for path in (tmp_path / "data").iterdir()} <= {".lock"}
    server.fault = None
    assert_right(load_splits("cifar10", download=True), (3, 32, 32), 100)
