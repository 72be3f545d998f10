"""Folders of images, as people really keep them."""

import os
import struct
import sys
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from lrpilot.data import images, limits, load_splits, tree
from lrpilot.data.images import decode_images
from lrpilot.errors import UserError

GREY = (np.arange(48, dtype=np.uint8) * 5).reshape(6, 8)
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], -1)


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LRPILOT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("LRPILOT_MAX_IMAGE_SIDE", raising=False)


def make_tree(root, *folders, count=5):
    """The grey level of an image is the number of its folder, times 10, plus its own."""
    for i, folder in enumerate(folders):
        (root / folder).mkdir(parents=True, exist_ok=True)
        for j in range(count):
            Image.new("L", (8, 6), 10 * i + j).save(root / folder / f"my image {j}.PNG")
    return str(root)


def folders_of(part):
    """Which folders a part's images came from, with the label that each was given."""
    return set(zip((part.x[:, 0, 0, 0] // 10).tolist(), part.y.tolist(), strict=True))


def test_classes_without_parts_among_clutter(tmp_path):
    root = tmp_path / "mes données"
    make_tree(root / "top", "bus", "bus/night", "train", ".ipynb_checkpoints", "__MACOSX/bus")
    for name in [".DS_Store", "README.txt", "bus/Thumbs.db", "bus/._my image 0.PNG"]:
        (root / "top" / name).write_text("clutter")
    before = sorted(root.rglob("*"))
    data = load_splits(root)
    assert data.classes == ("bus", "train")
    assert folders_of(data.train) == {(0, 0), (1, 0), (2, 1)}
    assert [len(part.y) for part in (data.train, data.val, data.test)] == [10, 2, 3]
    assert sorted(root.rglob("*")) == before


@pytest.mark.parametrize(
    "parts",
    [
        ("train", "val", "test"),
        ("Training", "VALID", "Test"),
        ("seg_train/seg_train", "dev", "test"),
        ("TrainData", "ValData", "TestData"),
        ("trainingSet", "validationSet", "testSet"),
        ("trainimages", "evalimages", "testimages"),
        ("PetsTrain", "PetsVal", "PetsEval"),
    ],
)
def test_the_users_own_parts_are_kept(tmp_path, parts):
    train, val, test = parts
    mac = unicodedata.normalize("NFD", "Crème brûlée")
    folders = [f"{train}/crème brûlée", f"{train}/tea", f"{val}/tea", f"{test}/{mac}"]
    root = make_tree(tmp_path / "d", *folders)
    data = load_splits(root)
    assert data.classes == ("crème brûlée", "tea")
    assert folders_of(data.train) == {(0, 0), (1, 1)}
    assert (folders_of(data.val), folders_of(data.test)) == ({(2, 1)}, {(3, 0)})
    assert (len(data.val.y), len(load_splits(root, val_size=2).val.y)) == (5, 2)
    with pytest.raises(UserError, match="only 5 examples"):
        load_splits(root, val_size=6)


@pytest.mark.parametrize(
    ("train", "other", "part"), [("TrainData", "TestData", "test"), ("train", "eval", "val")]
)
def test_two_parts_are_not_taken_for_classes(tmp_path, train, other, part):
    folders = [f"{top}/{name}" for top in (train, other) for name in ("cat", "dog")]
    data = load_splits(make_tree(tmp_path / "d", *folders))
    assert data.classes == ("cat", "dog")
    assert folders_of(getattr(data, part)) == {(2, 0), (3, 1)}


@pytest.mark.parametrize(
    "folders",
    [
        "trn/cat trn/dog tst/cat tst/dog",
        "trn/cat trn/dog tst/Cat",
        "trn/cat trn/dog tst",
        "a/images/cat a/images/dog b/images/cat b/images/dog",
        "Airport/day Airport/night TrainStation/day TrainStation/night",
        "cat/train cat/test dog/train dog/test",
        "cat dog test",
    ],
)
def test_folders_that_could_be_classes_or_parts_are_a_question(tmp_path, folders):
    with pytest.raises(UserError, match=r"could be classes or parts.* a folder named train"):
        load_splits(make_tree(tmp_path / "d", *folders.split()))
    tops = {folder.split("/")[0] for folder in folders.split()}
    (tmp_path / "e").mkdir()
    (tmp_path / "d").rename(tmp_path / "e/train")
    assert {*load_splits(tmp_path / "e").classes} == tops
    assert {*load_splits(tmp_path / "e/train").classes} == tops


def test_classes_may_have_sub_folders_of_their_own(tmp_path):
    for i, folders in enumerate(["cat/images dog/images", "cat/tom cat/kit dog/rex dog/spot"]):
        assert load_splits(make_tree(tmp_path / str(i), *folders.split())).classes == ("cat", "dog")


def test_what_is_left_out_is_named_even_if_it_came_after_the_cache(tmp_path):
    root = make_tree(tmp_path / "d", "cat", "dog")
    assert "Left out" not in load_splits(root).summary
    (tmp_path / "d/bird/young").mkdir(parents=True)
    (tmp_path / "d/cat/film.mp4").touch()
    assert load_splits(root).summary.splitlines()[2:] == [
        "Left out, as folders with no images: 'bird/'",
        "Left out, as files that are not images: 'cat/film.mp4'",
    ]


def test_a_refusal_names_the_empty_class_behind_it(tmp_path):
    (tmp_path / "d/dog").mkdir(parents=True)
    with pytest.raises(UserError, match=r"only class is 'cat'.*no images: 'dog/'"):
        load_splits(make_tree(tmp_path / "d", "cat"))


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, names are always Unicode")
def test_class_folders_in_a_code_page_need_their_encoding(tmp_path):
    root = make_tree(tmp_path / "d", *(os.fsdecode(n.encode("cp866")) for n in ("кот", "пёс")))
    with pytest.raises(UserError, match="--encoding"):
        load_splits(root)
    assert load_splits(root, encoding="cp866").classes == ("кот", "пёс")


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ((".hidden",), "no images"),
        (("a",), "only class is 'a'"),
        (("a", "b", "."), "in no class folder"),
        (("train/a", "train/b", "test"), r"test.my image 0\.PNG is in no class folder"),
        (("train/a", "train/b", "test/c"), "label 'c'"),
        (("train/a", "train/b", "extra/a"), "unclear what 'extra' is"),
        (("val/a", "test/a"), "no train folder"),
        (("cat", "cat."), "differ only"),
    ],
)
def test_an_unclear_layout_is_refused(tmp_path, folders, message):
    with pytest.raises(UserError, match=message):
        load_splits(make_tree(tmp_path / "d", *folders))


@pytest.mark.parametrize("name", ["cut.png", "page.jpg", "phone.HEIC", "link.png", "loop"])
def test_an_unreadable_entry_is_named(tmp_path, name):
    root = make_tree(tmp_path / "d", "a", "b")
    path = tmp_path / "d/b" / name
    if name == "cut.png":
        Image.fromarray(COLOUR).save(path)
        os.truncate(path, 50)
    elif name in ("link.png", "loop"):
        path.symlink_to(root if name == "loop" else "nowhere")
    else:
        path.write_text("<html>")
    with pytest.raises(UserError, match=f"b.{name}"):
        load_splits(root)


def test_the_cache_spares_decoding_until_the_folder_changes(tmp_path, monkeypatch):
    def levels():
        data = load_splits(root)
        return {
            int(image[0, 0, 0]) for part in (data.train, data.val, data.test) for image in part.x
        }

    root = make_tree(tmp_path / "d", "a", "b", count=3)
    first = levels()
    with monkeypatch.context() as patch:
        patch.delattr(images, "decode_images")
        assert levels() == first == {0, 1, 2, 10, 11, 12}
    Image.new("L", (8, 6), 99).save(tmp_path / "d/a/my image 0.PNG")
    assert levels() == {99, 1, 2, 10, 11, 12}
    (tmp_path / "d/b/my image 0.PNG").unlink()
    assert levels() == {99, 1, 2, 11, 12}
    (tmp_path / "d/b").rename(tmp_path / "d/c")
    assert load_splits(root).classes == ("a", "c")


def decoded(folder, *pictures, name="x.png", max_side=128, **options):
    paths = [str(folder / f"{i}{name}") for i in range(len(pictures))]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path, **options)
    return decode_images(paths, max_side).transpose(0, 2, 3, 1)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
def test_grey_is_one_channel_however_it_was_saved(tmp_path, mode):
    x = decoded(tmp_path, Image.fromarray(GREY).convert(mode))
    np.testing.assert_array_equal(x[0], GREY[..., None])


@pytest.mark.parametrize("name", ["x.png", "x.tif", "x.pgm"])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, name):
    x = decoded(tmp_path, Image.fromarray(GREY.astype(np.uint16) * 257), name=name)
    np.testing.assert_array_equal(x[0, ..., 0], GREY)


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize("name", ["x.png", "x.tif"])
def test_the_bits_in_use_keep_their_contrast_and_a_dark_image_stays_dark(tmp_path, name, bits):
    shades = [GREY // 8, GREY]
    deep = [np.rint(shade * ((2**bits - 1) / 255)).astype(np.uint16) for shade in shades]
    x = decoded(tmp_path, *map(Image.fromarray, deep), name=name)
    np.testing.assert_array_equal(x[..., 0], shades)


def deep_png(values):
    """Pillow cannot write 16-bit colour."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = [b"IHDR" + struct.pack(">2I5B", 8, 6, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows)]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c))
        for c in [*chunks, b"IEND"]
    )


def deep_tiff(values, pack=bytes):
    data = pack(values.astype("<u2").tobytes())
    method = 1 if pack is bytes else 8
    tags = {256: 8, 257: 6, 258: 16, 259: method, 262: 2, 273: 110, 277: 3, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + data


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("save", [deep_png, deep_tiff, lambda v: deep_tiff(v, zlib.compress)])
def test_deep_colour_keeps_its_contrast_too(tmp_path, save, bits):
    (tmp_path / "x").write_bytes(save(np.rint(COLOUR * ((2**bits - 1) / 255))))
    x = decode_images([str(tmp_path / "x")], 128)
    np.testing.assert_array_equal(x[0].transpose(1, 2, 0), COLOUR)


@pytest.mark.parametrize("suffix", ["bmp", "gif", "webp", "ppm"])
def test_the_other_formats(tmp_path, suffix):
    x = decoded(tmp_path, Image.fromarray(COLOUR), name=f"x.{suffix}", lossless=True)
    np.testing.assert_array_equal(x[0], COLOUR)


def test_mixed_modes_become_rgb_over_white(tmp_path):
    colour = Image.fromarray(COLOUR)
    clear = Image.new("RGBA", (8, 6))
    x = decoded(tmp_path, colour.convert("RGBA"), colour.quantize(), Image.fromarray(GREY), clear)
    expected = [COLOUR, COLOUR, np.stack([GREY] * 3, -1), np.full_like(COLOUR, 255)]
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("name", ["x.png", "x.jpg", "x.tif"])
def test_exif_rotation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    options = {"quality": 100} if name == "x.jpg" else {}
    x = decoded(tmp_path, Image.fromarray(np.rot90(GREY)), name=name, exif=exif, **options)
    np.testing.assert_allclose(x[0, ..., 0].astype(int), GREY, atol=2)


def test_mixed_sizes_are_scaled_to_the_median_and_cropped_at_the_centre(tmp_path):
    wide = Image.new("L", (240, 60))
    wide.paste(200, (60, 0, 180, 60))
    pictures = (wide, Image.new("L", (40, 30), 7), Image.new("L", (4, 3), 9))
    x = decoded(tmp_path, *pictures)
    assert x.shape == (3, 30, 40, 1)
    assert [np.unique(image).tolist() for image in x] == [[200], [7], [9]]
    assert decoded(tmp_path, *pictures, max_side=8).shape == (3, 6, 8, 1)


def test_limits_say_how_to_get_under_them(tmp_path, monkeypatch):
    root = make_tree(tmp_path / "d", "a", "b")
    monkeypatch.setattr(limits, "MAX_DECODED_BYTES", 400)
    with pytest.raises(UserError, match="Lower LRPILOT_MAX_IMAGE_SIDE"):
        load_splits(root)
    monkeypatch.setenv("LRPILOT_MAX_IMAGE_SIDE", "4")
    assert load_splits(root).train.x.shape[1:] == (1, 3, 4)
    monkeypatch.setattr(limits, "MAX_IMAGES", 9)
    with pytest.raises(UserError, match="over 9 images"):
        load_splits(root)


def test_a_long_decoding_is_announced_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tree, "_NOTICE_FROM", 10)
    root = make_tree(tmp_path / "photos", "cat", "dog")
    load_splits(root)
    load_splits(root)
    assert capsys.readouterr().err.count("Decoding 10 images") == 1
