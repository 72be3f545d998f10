"""Tables as Kaggle, pandas and spreadsheets save them."""

import csv
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lrpilot.data import limits, sheet
from lrpilot.data.table import read_table
from lrpilot.errors import UserError

CLEAN = "width,mass,label\n1.5,1200,café\n-2.25,30,tea\n0.125,4500.5,café\n4,6,tea\n"
ROWS = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def save_and_read(content, **options):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "t.csv", **options)

    return save_and_read


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "padded": CLEAN.replace(",", " , "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "spaces": CLEAN.replace(",", " "),
    "stray separators": CLEAN.replace("6,tea", "6,tea,,,"),
    "a row of white space": CLEAN.replace("4,6", "\t,\xa0,\n4,6"),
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


def table(header, *columns):
    return "\n".join([header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))])


COUNT = list(range(1, 13))
TWO, THREE = [n % 2 for n in COUNT], [n % 3 for n in COUNT]
REAL = [n * 7 % 12 + 0.5 for n in COUNT]
WORDS = ["odd" if n else "even" for n in TWO]


@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "utf-16", "utf-16-le", "shift_jis"])
def test_another_encoding_is_asked_for_and_never_guessed(read, encoding):
    content = CLEAN.replace("café", "кофе").encode(encoding)
    with pytest.raises(UserError, match="--encoding"):
        read(content)
    assert read(content, encoding=encoding).classes == ("tea", "кофе")


def test_a_foreign_byte_far_down_is_noticed(read):
    with pytest.raises(UserError, match="--encoding"):
        read((CLEAN.replace("é", "e") + "1.5,2,tea\n" * 5000 + "1,2,thé\n").encode("cp1252"))


@pytest.mark.parametrize(
    ("header", "columns", "rivals"),
    [
        ("survived,class,age", (TWO, THREE, REAL), "'survived' and 'class'"),
        ("survived,age,class", (TWO, REAL, THREE), "'survived' and 'class'"),
        ("won,class,age", (TWO, THREE, REAL), "'won' and 'class'"),
        ("category,age,sold", (THREE, REAL, TWO), "'category' and 'sold'"),
        ("a,category,b,y", (REAL, THREE, REAL, TWO), "'category' and 'y'"),
        ("churn,age,sex", (TWO, REAL, WORDS), "'churn' and 'sex'"),
        ("label,a,target", (THREE, REAL, TWO), "'label' and 'target'"),
    ],
)
def test_two_candidates_for_the_label_are_a_question(read, header, columns, rivals):
    with pytest.raises(UserError, match=f"{rivals} could each be.*--label-column"):
        read(table(header, *columns))


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("label,class,age", (TWO, THREE, REAL)),
        ("rooms,age,class", (THREE, REAL, TWO)),
        ("class,f1,f2", (TWO, REAL, THREE)),
        ("class,age,legs", (WORDS, REAL, THREE)),
        ("rooms,target,age", (THREE, TWO, REAL)),
        ("class,x,y", (TWO, REAL, THREE)),
    ],
)
def test_a_feature_of_few_values_is_no_rival_to_a_clear_label(read, header, columns):
    assert read(table(header, *columns)).parts["train"].y.tolist() == TWO


@pytest.mark.parametrize(
    ("header", "choice"),
    [
        ("survived,class,age", "survived"),
        ("Survived,class,age", "survived"),
        ("survived,class,age", "1"),
        ("a,a,b", "1"),
        ("won,2023,2024", "won"),
        ("0,1,2", "0"),
        ("id,a,b", "id"),
        ("", "1"),
    ],
)
def test_the_label_column_is_chosen_by_name_or_number(read, header, choice):
    part = read(table(header, TWO, THREE, REAL), label_column=choice).parts["train"]
    assert (part.x.T.tolist(), part.y.tolist()) == ([THREE, REAL], TWO)


@pytest.mark.parametrize(
    ("choice", "message"),
    [("c", r"none of its columns \(a, a, b\)"), ("4", "none of"), ("a", "2 of its columns")],
)
def test_a_label_column_that_is_not_one_column_is_refused(read, choice, message):
    with pytest.raises(UserError, match=message):
        read(table("a,a,b", TWO, THREE, REAL), label_column=choice)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *((name, COUNT) for name in ["Unnamed: 0", "Unnamed: 0.1", "index", "S.No", "rowid"]),
        ("PassengerId", COUNT),
        ("sample_id", [n * 5 % 13 for n in COUNT]),
        ("Movie ID", [f"Total Recall {n}" for n in COUNT]),
    ],
)
def test_identifiers_are_left_out_and_named(read, name, cells):
    corpus = read(table(f",{name},a,label", COUNT, cells, REAL, TWO))
    assert corpus.parts["train"].x.T.tolist() == [REAL]
    assert f"identifiers: column 1 (''), column 2 ('{name}')" in corpus.notes[-1]


def test_columns_that_only_resemble_identifiers_are_kept(read):
    corpus = read(table("day,store_id,acid,lens_index,label", COUNT, THREE, REAL, REAL, TWO))
    assert corpus.parts["train"].x.T.tolist() == [COUNT, THREE, REAL, REAL]
    assert corpus.notes[-1] == "Kept as features, though they count the rows: 'day'"


@pytest.mark.parametrize("line", [2, 7, 14])
@pytest.mark.parametrize(
    "row", ["Total,1,2,6", "Subtotal,1,2,1", "Итого,72,12,6", ",72,12,6", "0,1,2,odd total"]
)
def test_a_total_is_refused_by_line(read, row, line):
    lines = table("id,a,b,label", COUNT, REAL, THREE, TWO).splitlines()
    lines.insert(line - 1, row)
    with pytest.raises(UserError, match=f"line {line} is a summary"):
        read("\n".join(lines))


@pytest.mark.parametrize("delimiter", [",", " ", "\t", ";"])
def test_savetxt_with_its_header_as_a_comment(tmp_path, delimiter):
    header = "measured today\n" + delimiter.join(["label", "a", "b"])
    np.savetxt(tmp_path / "t.csv", np.c_[TWO, REAL, THREE], delimiter=delimiter, header=header)
    corpus = read_table(tmp_path / "t.csv")
    assert corpus.parts["train"].x.T.tolist() == [REAL, THREE]
    assert (corpus.parts["train"].y.tolist(), corpus.classes) == (TWO, ("0", "1"))


def test_lines_are_counted_across_frames_titles_and_gaps(read, monkeypatch):
    monkeypatch.setattr(sheet, "_CELLS_A_FRAME", 200)
    content = "A title\n" + table("a,label", REAL, TWO).replace("\n", "\n\n")
    assert read(content).parts["train"].x.T.tolist() == [REAL]
    with pytest.raises(UserError, match=r"line 27, column 1 .* holds 'x'"):
        read(content + "\nx,1")


def test_a_short_row_cannot_hide_behind_a_closing_identifier(read):
    assert len(read("a,label,id\n1,0,7\n2,1,\n").parts["train"].y) == 2
    with pytest.raises(UserError, match="line 3 has 2 cells"):
        read("a,label,id\n1,0,7\n1,8\n2,1,9\n")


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
