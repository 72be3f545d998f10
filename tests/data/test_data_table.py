"""Tables as Kaggle, pandas and spreadsheets save them."""

import csv
import re
import shlex
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lrpilot.data import limits
from lrpilot.data.table import read_table
from lrpilot.errors import UserError
from lrpilot.flags import FlagParser
from lrpilot.tasks.options import TaskOptions

CLEAN = "width,mass,label\n1.5,1200,café\n-2.25,30,tea\n0.125,4500.5,café\n4,6,tea\n"
ROWS = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def load(path, label_column=None, encoding=None, columns=(), drop_columns=()):
    return read_table(path, label_column, encoding, columns, drop_columns)


@pytest.fixture
def read(tmp_path):
    def save_and_read(content, **options):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return load(tmp_path / "t.csv", **options)

    return save_and_read


@pytest.fixture
def cures(read):
    """The features after following each cure of a refusal, typed as the message gives it."""

    def follow(content, message, **options):
        with pytest.raises(UserError, match=message) as refusal:
            read(content, **options)
        parser, results = FlagParser("", TaskOptions), []
        for flags in re.findall(r"give (--(?:drop-)?columns .*)", str(refusal.value)):
            given, problems = parser.read(shlex.split(flags))
            assert not problems
            results.append(read(content, **options | given).parts["train"].x.T.tolist())
        return results

    return follow


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "padded": CLEAN.replace(",", " , "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "excel's unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "excel's plain csv": CLEAN.replace("width", "width at 20 °C").encode("cp1252"),
    "a last line of commas": CLEAN + "," * 100,
    "a long row of commas inside": CLEAN.replace("4,6", "," * 5000 + "\n4,6"),
    "units": CLEAN.replace("label\n", "label\nµm,kg,-\n"),
    "units, label by position": CLEAN.replace("label\n", "drink\nµm,kg,\n"),
    "groups above the names": "Size,Size,Kind\n" + CLEAN.replace("label", "drink"),
    "money and percentages": CLEAN.replace("1200", '"$1,200"').replace("0.125", "12.5%"),
    "euros": GERMAN.replace("1200", "1.200 €").encode("cp1252"),
    "a named empty column": CLEAN.replace("label", "label,Remarks").replace("é\n", "é,\n"),
    "a break in a name": CLEAN.replace("width", '"width\n(cm)"'),
    "one accent as macOS saves it": CLEAN.partition("\n")[2].replace("é", "e\u0301", 1),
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


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["Temp (°C)", "size (µm)", "price €", "durée", "m²", "Größe"])
def test_one_sign_in_a_table_of_numbers_is_read_as_excel_saved_it(read, encoding, name):
    corpus = read(table(f"{name},b,label", REAL * 9, THREE * 9, WORDS * 9).encode(encoding))
    assert corpus.notes["Features"] == f"{name!r}, 'b'"


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1251", "кофе"), ("cp932", "紅茶です"), ("cp1253", "καφές")]
)
def test_another_code_page_is_detected_and_named(read, encoding, name):
    corpus = read(CLEAN.replace("café", name).encode(encoding))
    assert corpus.classes == ("tea", name)
    assert re.match("read as .*--encoding", corpus.notes["Text"])


def test_a_given_encoding_is_the_one_used(read):
    content = CLEAN.replace("café", "żółć").encode("cp1250")
    assert read(content, encoding="cp1250").classes == ("tea", "żółć")
    with pytest.raises(UserError, match="not text in utf-8"):
        read(content, encoding="utf-8")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_an_accent_far_down_is_read(read, encoding):
    content = "a,label\n" + "0.12345678,tea\n" * 15_000 + "1,crème brûlée\n"
    corpus = read(content.encode(encoding))
    assert np.bincount(corpus.parts["train"].y).tolist() == [1, 15_000]
    assert corpus.classes[0] == "crème brûlée" or "--encoding" in corpus.notes["Text"]


@pytest.mark.parametrize(
    ("header", "columns", "rivals"),
    [
        ("survived,class,age", (TWO, THREE, REAL), "'survived', 'class'"),
        ("survived,age,class", (TWO, REAL, THREE), "'survived', 'class'"),
        ("won,class,age", (TWO, THREE, REAL), "'won', 'class'"),
        ("category,age,sold", (THREE, REAL, TWO), "'category', 'age', 'sold'"),
        ("a,category,b,y", (REAL, THREE, REAL, TWO), "'category', 'b', 'y'"),
        ("churn,age,sex", (TWO, REAL, WORDS), "'churn', 'sex'"),
        ("label,a,target", (THREE, REAL, TWO), "'label', 'target'"),
        ("a,won,remarks", (REAL, TWO, WORDS), "'won', 'remarks'"),
        ("a,won,name", (REAL, TWO, [f"n{n}" for n in COUNT]), "'won', 'name'"),
    ],
)
def test_two_candidates_for_the_label_are_a_question(read, header, columns, rivals):
    with pytest.raises(UserError, match=f"unclear which column .*{rivals}.*--label-column"):
        read(table(header, *columns))


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("label,class,age", (TWO, THREE, REAL)),
        ("rooms,age,class", (THREE, REAL, TWO)),
        ("class,f1,f2", (TWO, REAL, THREE)),
        ("class,age,legs", (WORDS, REAL, THREE)),
        ("rooms,target,age", (THREE, TWO, REAL)),
        ("age,default,subscribed", (REAL, TWO[::-1], WORDS)),
        ("a,result,species", (REAL, THREE, WORDS)),
        ("result,a,kind", (THREE, REAL, WORDS)),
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
    [("c", "none of its columns .'a', 'a', 'b'."), ("4", "none of"), ("a", "2 of its columns")],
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
    assert f"column 1 (''), column 2 ('{name}')" in corpus.notes.values()


SORTED = sorted(TWO)
SCATTERED = [n * 37 % 101 for n in COUNT]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *((name, COUNT) for name in ["atomic_number", "humid", "day", "Id (mA)", "Current (Id)"]),
        *((name, SCATTERED) for name in ["Id (mA)", "Id_mA", "index", "NO", "row", "acid", ""]),
        *((name, REAL) for name in ["Id", "pipe_id", "lens_index", "Unnamed: 0"]),
        ("store_id", THREE),
    ],
)
def test_a_column_that_may_be_data_is_kept(read, name, cells):
    part = read(table(f"a,{name},label", REAL, cells, TWO)).parts["train"]
    assert part.x.T.tolist() == [REAL, cells]


def test_a_swept_percentage_may_decide_the_class(read):
    humid = [n + 39 for n in COUNT]
    part = read(table("a,humid,label", REAL, humid, SORTED)).parts["train"]
    assert part.x.T.tolist() == [REAL, humid]


def test_a_first_column_of_measurements_needs_no_name(read):
    assert read(table(",a,label", REAL, THREE, TWO)).parts["train"].x.T.tolist() == [REAL, THREE]


def test_an_index_that_starts_again_is_left_out(read):
    part = read(table(",a,label", [*range(6)] * 2, REAL, TWO)).parts["train"]
    assert part.x.T.tolist() == [REAL]


def test_what_is_left_out_is_judged_by_all_its_rows(read):
    stores, late = [*range(300)] * 2, [""] * 599 + [5]
    part = read(table("store_id,label", stores, [0] * 300 + [1] * 300)).parts["train"]
    assert part.x.T.tolist() == [stores]
    with pytest.raises(UserError, match=r"line 2, column 2 \('late'\) is empty"):
        read(table("a,late,label", REAL * 50, late, TWO * 50))


@pytest.mark.parametrize(
    ("name", "cells", "labels"),
    [
        ("record", COUNT, SORTED),
        ("case", [n + 100 for n in COUNT], SORTED),
        ("Lfd. Nr", [n + 20_240_000 for n in COUNT], SORTED),
        ("countdown", COUNT[::-1], SORTED),
        ("shuffled", [n * 5 % 12 for n in COUNT], [int(n * 5 % 12 > 5) for n in COUNT]),
        ("thinned", [n * n for n in range(24)], sorted(TWO * 2)),
        ("patient_id", [n // 2 for n in range(12)], SORTED),
    ],
)
def test_a_count_of_rows_that_gives_the_class_away_is_a_question(cures, name, cells, labels):
    real = (REAL * 2)[: len(cells)]
    content = table(f"id,{name},a,label", range(len(cells)), cells, real, labels)
    assert cures(content, "number the rows") == [[real], [np.float32(cells).tolist(), real]]


@pytest.mark.parametrize("name", ["remarks", "Bob's notes, 2nd", "", "-x", "a", "1"])
@pytest.mark.parametrize("cells", [WORDS, ["", "", "", "odd one"] * 3, [f"n{n}" for n in COUNT]])
def test_a_column_of_text_names_the_flag_that_leaves_it_out(cures, name, cells):
    content = table(f'a,"{name}",label', REAL, cells, TWO)
    assert cures(content, "text in column 2") == [[REAL]]


def test_remarks_after_the_label_are_not_taken_for_it(cures):
    content = table("a,kind,Remarks", REAL, WORDS, ["checked", "new"] * 6)
    assert cures(content, "the label is column 2") == [[REAL]]


def test_a_cure_keeps_the_columns_that_were_dropped_before(cures):
    content = table("a,b,c,label", REAL, THREE, ["", *THREE[1:]], TWO)
    assert cures(content, "line 2, column 3 .* is empty", drop_columns=["b"]) == [[REAL]]


@pytest.mark.parametrize(
    "options",
    [
        {"columns": ["id", "A"]},
        {"columns": ["a,id,label"]},
        {"columns": ["1-2"]},
        {"columns": ["2", "1"]},
        {"columns": ["1-5"], "drop_columns": ["b, c", "note"]},
    ],
)
def test_features_are_chosen_by_name_number_or_range(read, options):
    content = table('id,a,"b, c",label,note', COUNT, REAL, THREE, SORTED, WORDS)
    part = read(content, **options).parts["train"]
    assert (part.x.T.tolist(), part.y.tolist()) == ([COUNT, REAL], SORTED)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["width,hight"]}, "are named 'hight'. Give --columns"),
        ({"drop_columns": ["2-9"]}, "Give --drop-columns a name, or a number from 1 to 3"),
        ({"drop_columns": ["1-2"]}, "no column is left"),
    ],
)
def test_a_wrong_choice_of_columns_is_refused(read, options, message):
    with pytest.raises(UserError, match=message):
        read(CLEAN, **options)


def test_a_quote_left_open_in_a_dropped_column_cannot_swallow_rows(read):
    notes = ["x", '"5 inch', "x", "x", 'a 6"', *"x" * 7]
    with pytest.raises(UserError, match=r"line 3 .* Close its quote"):
        read(table("a,label,note", REAL, TWO, notes), drop_columns=["note"])


@pytest.mark.parametrize("line", [2, 7, 14])
@pytest.mark.parametrize("row", ["Total,1,2,6", "Subtotal,1,2,1", "Итого,72,12,6", ",72,12,6"])
def test_a_total_is_refused_by_line(read, row, line):
    lines = table("id,a,b,label", COUNT, REAL, THREE, TWO).splitlines()
    lines.insert(line - 1, row)
    with pytest.raises(UserError, match=f"line {line} looks like a total"):
        read("\n".join(lines))


@pytest.mark.parametrize(
    "row",
    [
        "72,12,",
        "6,1,",
        "72,12",
        "72,,",
        "Total,12,",
        "72,12,Summe",
        "6,1,Average",
        "6,1,mean\n3,1,std",
    ],
)
def test_a_closing_total_is_called_one_whatever_its_label(read, row):
    with pytest.raises(UserError, match="line 14 looks like a total"):
        read(table("a,b,label", REAL, THREE, WORDS) + f"\n{row}")


@pytest.mark.parametrize(
    "captions", [("Subtotal",) * 2, ("a Total", "b Total"), ("Zw.-Summe",) * 2]
)
def test_subtotals_are_known_by_their_sums(read, captions):
    with pytest.raises(UserError, match="line 5 looks like a total"):
        read(
            "p,q,label\n1,5,a\n2,3,a\n4,1,a\n7,9,{}\n2,2,b\n3,1,b\n1,1,b\n6,4,{}".format(*captions)
        )


@pytest.mark.parametrize(
    "classes",
    [("Subtotal gastrectomy", "Total gastrectomy"), ("Subtotal", "Total"), ("Average", "Good")],
)
@pytest.mark.parametrize("y", [TWO, SORTED, [0] * 5 + [1] + [0] * 6])
def test_a_class_may_be_named_like_a_total(read, classes, y):
    corpus = read(table("age,size,label", SCATTERED, REAL, [classes[i] for i in y]))
    assert (corpus.classes, corpus.parts["train"].y.tolist()) == (classes, y)


def test_a_header_of_numbers_is_not_taken_for_an_example(read):
    content = table("400,410,kind", REAL, THREE, WORDS)
    with pytest.raises(UserError, match=r"line 1 may be a header.* --label-column 'kind'"):
        read(content)
    assert read(content, label_column="kind").parts["train"].x.T.tolist() == [REAL, THREE]


@pytest.mark.parametrize("header", ["a,b,kind\n", ""])
@pytest.mark.parametrize("row", ["NA,NA,odd", "1,,odd", "about 1,2,odd", "1"])
def test_a_faulty_first_example_is_not_taken_for_a_title_or_a_header(read, header, row):
    with pytest.raises(UserError, match=f"line {1 + bool(header)}[ ,]"):
        read(header + table(row, REAL, THREE, WORDS), label_column="3")


@pytest.mark.parametrize("delimiter", [",", " ", "\t", ";"])
def test_savetxt_with_its_header_as_a_comment(tmp_path, delimiter):
    header = "measured today\n" + delimiter.join(["label", "a", "b"])
    np.savetxt(tmp_path / "t.csv", np.c_[TWO, REAL, THREE], delimiter=delimiter, header=header)
    corpus = load(tmp_path / "t.csv")
    assert corpus.parts["train"].x.T.tolist() == [REAL, THREE]
    assert (corpus.parts["train"].y.tolist(), corpus.classes) == (TWO, ("0", "1"))


def test_lines_are_counted_across_titles_and_gaps(read):
    content = "A title\n" + table("a,label", REAL, TWO).replace("\n", "\n\n")
    assert read(content).parts["train"].x.T.tolist() == [REAL]
    with pytest.raises(UserError, match=r"line 27, column 1 .* holds 'x'"):
        read(content + "\nx,1")


def test_a_short_row_cannot_hide_behind_a_closing_identifier(read):
    assert len(read("a,label,id\n1,0,7\n2,1,\n").parts["train"].y) == 2
    with pytest.raises(UserError, match="line 3 has 2,"):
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
        ("a,b,c\n1,2,0\n3,4,1\n", "which column .'a', 'b', 'c'."),
        ("sex,age,smoker\nf,2,0\nm,4,1\n", "which column"),
        ("1,2,0\n3,4,1\n", "which column .1, 2, 3."),
        ("a,class,target\n1,2,0\n3,4,1\n", "'class', 'target'"),
        ("a;label\n1.234;x\n5;y\n", "'1.234' on line 2 could be 1.234 or 1234"),
        (GERMAN.replace("30", "3.5"), "line 3, column 2 .* decimal mark"),
        (CLEAN.replace("30", ""), r"line 3, column 2 \('mass'\) is empty"),
        (CLEAN.replace("30", "nan"), "holds 'nan'"),
        (CLEAN.replace("30", "1e99"), "holds '1e99'"),
        (CLEAN.replace("30", "3_0"), "holds '3_0'"),
        (CLEAN.replace("30", "3,0"), "line 3 has 4,"),
        (CLEAN.replace("30,tea", '30,"tea'), "Close its quote"),
        (CLEAN.replace("6,tea", "6,NA"), "line 5.* holds 'NA'"),
        (CLEAN.replace("6,tea", "6,0.5"), "name or whole number"),
        (CLEAN.replace("6,tea", "6,#DIV/0!"), "line 5.* class's name"),
        (CLEAN.replace("6,tea", "6,tea."), "'tea' and 'tea.' differ only"),
        ("a,label\n1,0\n2,about 1\n3,1\n", "line 3 has the label 'about 1'"),
        (CLEAN + "1,2\n", "line 6 has 2,"),
        (CLEAN + CLEAN, "line 6.* holds 'width'"),
        (CLEAN + "3.375,5736.5,Total\n", "line 6 looks like a total"),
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
    corpus = load(path)
    np.testing.assert_array_equal(corpus.parts["train"].x, x)
    assert [corpus.classes[i] for i in corpus.parts["train"].y] == labels


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*',,;;\n\n"  .-12ay', "label", "id", "\r"]), max_size=30))
def test_any_text_is_read_or_refused_without_a_crash(path, pieces):
    path.write_text("".join(pieces))
    with suppress(UserError):
        part = load(path).parts["train"]
        assert len(part.x) == len(part.y)
        assert np.isfinite(part.x).all()
