"""Tables as Kaggle, pandas and spreadsheets save them."""

import csv
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lrpilot.data import limits
from lrpilot.data.table import read_table
from lrpilot.errors import UserError

CLEAN = "width,mass,label\n1.5,1200,café\n-2.25,30,tea\n0.125,4500.5,café\n4,6,tea\n"
ROWS = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def save_and_read(content):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "t.csv")

    return save_and_read


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "padded": CLEAN.replace(",", " , "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": CLEAN.encode("cp1252"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1200", "1.200").replace("4500", "4.500"),
    "thousands commas": CLEAN.replace("1200", '"1,200"'),
    "excel's hint": "sep=;\n" + GERMAN,
    "titles": "Survey, final,\nExported,2024,\n,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "empty columns": "".join(f",{row},,\n" for row in ROWS),
    "no header": CLEAN.partition("\n")[2],
    "no header, decimal commas": GERMAN.partition("\n")[2],
    "label by position": CLEAN.replace("label", "drink"),
    "numbered columns": CLEAN.replace("width,mass", "0,1"),
    "pandas index": "".join(f"{i - 1 if i else ''},{row}\n" for i, row in enumerate(ROWS)),
    "ids": "".join(f"{f'n{i}' if i else 'Id'},{row}\n" for i, row in enumerate(ROWS)),
}


@pytest.mark.parametrize("content", SAME_AS_CLEAN.values(), ids=SAME_AS_CLEAN)
def test_spellings_of_one_table(read, content):
    corpus = read(content)
    part = corpus.parts["train"]
    assert part.x.tolist() == [[1.5, 1200], [-2.25, 30], [0.125, 4500.5], [4, 6]]
    assert (part.y.tolist(), corpus.classes) == ([0, 1, 0, 1], ("café", "tea"))


def test_a_class_named_like_a_label_column_is_not_a_header(read):
    corpus = read("a,b,kind\n1,2,decoy\n3,4,target\n5,6,decoy\n7,8,decoy\n")
    assert corpus.parts["train"].y.tolist() == [0, 1, 0, 0]


def test_pixel_columns_are_placed_by_their_numbers(read):
    corpus = read("label,pixel10,pixel11,pixel8,pixel9\n0,3,4,1,2\n1,0,0,0,0\n")
    assert corpus.parts["train"].x[0].tolist() == [[[1, 2], [3, 4]]]


@pytest.mark.parametrize("header", ["pixel{}", "1x{}", None])
def test_kaggles_mnist_is_read_as_images(read, header):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 784))
    pixels[:, -1] = 0
    rows = [[label, *row] for label, row in zip([7, 3, 10, 3], pixels, strict=True)]
    if header:
        rows.insert(0, ["label", *map(header.format, range(784))])
    part = read("\n".join(",".join(map(str, row)) for row in rows)).parts["train"]
    assert (part.x.dtype, part.y.tolist()) == (np.uint8, [1, 0, 2, 0])
    np.testing.assert_array_equal(part.x, pixels.reshape(4, 1, 28, 28))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no table"),
        (b"PK\x03\x04\x14\x00\x00", "not a text file"),
        ("a,b,c\n1,2,0\n3,4,1\n", r"which column \(a, b, c\)"),
        ("sex,age,smoker\nf,2,0\nm,4,1\n", "which column"),
        ("1,2,0\n3,4,1\n", "no header"),
        ("a,class,target\n1,2,0\n3,4,1\n", "'class' and 'target'"),
        ("a;label\n1.234;x\n5;y\n", "'1.234' on line 2 could be 1.234 or 1234"),
        (GERMAN.replace("30", "3.5"), "line 3, column 2 .* decimal mark"),
        (CLEAN.replace("30", ""), r"line 3, column 2 \('mass'\) is empty"),
        (CLEAN.replace("30", "nan"), "holds 'nan'"),
        (CLEAN.replace("30", "1e99"), "holds '1e99'"),
        (CLEAN.replace("30", "3_0"), "holds '3_0'"),
        (CLEAN.replace("30", "3,0"), "line 3 has 4 cells"),
        (CLEAN.replace("30,tea", '30,"tea'), "Close the quote"),
        (CLEAN.replace("6,tea", "6,NA"), "line 5.* no label"),
        (CLEAN.replace("6,tea", "6,0.5"), "name or a whole number"),
        (CLEAN.replace("6,tea", "6,#DIV/0!"), "line 5.* no label"),
        (CLEAN.replace("6,tea", "6,tea."), "'tea' and 'tea.' differ only"),
        ("a,label\n1,0\n2,about 1\n3,1\n", "line 3 has the label 'about 1'"),
        (CLEAN + "1,2\n", "line 6 has 2 cells"),
        (CLEAN + CLEAN, "line 6.* holds 'width'"),
        (CLEAN + "3.375,5736.5,Total\n", "line 6 is a summary"),
    ],
)
def test_unclear_or_wrong_content_is_refused(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_a_file_over_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECODED_BYTES", 50)
    with pytest.raises(UserError, match="limit"):
        read(CLEAN)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "t.csv"


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    values=st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), max_size=12),
    separator=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    name=st.text('ab,;|"é<', min_size=1, max_size=5),
    place=st.integers(0, 2),
)
def test_any_dialect_round_trips(path, values, separator, mark, quoting, name, place):
    x = np.resize(np.array([0.5, *values], np.float32), (6, 2))
    labels = [name, "other"] * 3
    rows = [["p", "q"]] + [[repr(v).replace(".", mark) for v in row] for row in x.tolist()]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting)
        for row, label in zip(rows, ["Label", *labels], strict=True):
            writer.writerow([*row[:place], label, *row[place:]])
    corpus = read_table(path)
    np.testing.assert_array_equal(corpus.parts["train"].x, x)
    assert [corpus.classes[i] for i in corpus.parts["train"].y] == labels


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*',,;;\n\n"  .-12ay', "label", "id", "\r"]), max_size=30))
def test_any_text_is_read_or_refused_without_a_crash(path, pieces):
    path.write_text("".join(pieces))
    with suppress(UserError):
        part = read_table(path).parts["train"]
        assert len(part.x) == len(part.y)
        assert np.isfinite(part.x).all()
