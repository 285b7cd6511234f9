import bz2
import gzip
import io

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay.jobs import kmeans
from tensorrelay.jobs._inputs import Input

TABLE = [[2.5, -1], [-1, 2]]
IRIS = "length,width,species,year\n5.1,3.5,Iris setosa,1936\n7,3.2,Iris versicolor,1937\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="a.csv", columns=None):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return Input(tmp_path / name, "data", columns, can_pick=True)._data.tolist()

    return read


@pytest.mark.parametrize(
    "text",
    [
        ",a,b\n0,2.5,-1\n1,-1,2\n",
        ",0,1\n0,2.5,-1\n1,-1,2\n",
        '"","a","b"\n"x, y",2.5,-1\n"z",-1,2\n',
        ",,a,b\nx,0,2.5,-1\nx,1,-1,2\n",
        b"\tcaf\xe9\tb c\r\n0\t2.5\t-1\r\n1\t-1\t2\r\n",
        "\ta\tb\nNew York\t2.5\t-1\nSan Jose\t-1\t2\n",
        '"a" "b"\n"1" 2.5 -1\n"2" -1 2\n',
        '"";"a";"b"\n"1";2,5;-1\n"2";-1;2\n',
        "a b\nx 2.5 -1\ny -1 2\n",
        "2.5\t-1\t\n-1\t 2\t\n\n",
        "2.5\t-1\n-1  2\t# one, two\n",
        "a,b,,\n2.5,-1,,\n-1,2,,\n,,,\n",
        "a,b\n2.5,-1,\n\n-1,2,\n",
        "\ufeffa;b\r2.5;-1\r-1;2",
        "2,5;-1\n-1;2,0\n",
        "2,500;-1\n-1;2\n",
        "a\tb\n2,5\t-1\n-1\t2\n",
        '"2,5","-1"\n"-1","2"\n',
        "Na,K\n2.5,-1\n-1,2\n",
        '"two\nlines",b\n2.5,-1\n-1,2\n',
        "Results of 2024\na,b\n2.5,-1\n-1,2\n",
        "Results, by site\na,b\n2.5,-1\n-1,2\n",
        "Results;\n;\na;b\n2,5;-1\n-1;2\n",
        "sep=;\na;b\n2,5;-1\n-1;2\n",
        "Some results\na b\n2.5 -1\n-1 2\n",
        "Results\n2.5,-1\n-1,2\n",
        "Results\t\n\t\n2.5\t-1\n-1\t2\n",
        "x (m)  y (m)\n2.5 -1\n-1 2\n",
        "  2.5D+00 -1.0D+00\n -1.0d0 0.2D+01\n",
        "########\n### A title ###\n#X Y\n2.5 -1\n#3 4\n# why?\n-1 2\n",
        "########\n# a,b\n2.5,-1\n#3,4\n-1,2 #note\n",
    ],
)
def test_a_table_loads_as_people_save_it(read, text):
    assert read(text) == TABLE


@pytest.mark.parametrize(
    "text",
    [
        "1.75\n2.5\n",
        "value\n1.75\n2.5\n",
        "Body mass\n1.75\n2.5\n",
        "Results\n\nvalue\n1.75\n2.5\n",
        "########\n# Results\n########\nvalue\n1.75\n2.5\n",
        '"x"\n"1" 1.75\n"2" 2.5\n',
        '"x"\n"1",1.75\n"2",2.5\n',
        'value\n"1,75"\n"2,5"\n',
        ",0\n0,1.75\n1,2.5\n",
    ],
)
def test_one_column_stays_one_column(read, text):
    assert read(text) == [[1.75], [2.5]]


def test_the_numbers_by_which_pandas_names_columns_are_never_taken_for_a_row_of_floats(read):
    assert read("0,1,2\n3.0,4.5,1e-09\n") == [[3, 4.5, 1e-9]]
    assert read("0,1,2\n3,4.5,5\n") == [[0, 1, 2], [3, 4.5, 5]]
    with pytest.raises(tr.UsageError, match="line 1 may be a row, or the numbers"):
        read("0,1\n" + "0.5,1.5\n" * 10)


def test_a_table_may_be_compressed_or_have_any_usual_suffix(read):
    text = b"2.5,-1\n-1,2\n"
    for name in "a.CSV", "a.tsv", "a.txt", "a.data", "a.dat":
        assert read(text, name) == read(gzip.compress(text), f"{name}.gz") == TABLE
    assert read(bz2.compress(text), "a.csv.bz2") == TABLE


def test_a_binary_array_named_like_a_table_is_still_an_array(tmp_path):
    for save in np.save, np.savez:
        save(stream := io.BytesIO(), np.zeros((3, 4)))
        (tmp_path / "a.dat").write_bytes(stream.getvalue())
        assert Input(tmp_path / "a.dat", "data").shape == (3, 4)


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
@pytest.mark.parametrize(
    "bad",
    ["#N/A", "#DIV/0!", "########", "#NAME?", "#NV", "NA", "n/a", "NaN", "-inf", "?", "1e999", "1_0", "5%"],
)
def test_a_row_with_a_bad_value_is_named_and_never_dropped(read, delimiter, bad):
    for header in [], [["a", "b", "c"]]:
        for row in [bad], [bad, "2", "3"], ["1", "2", bad], [bad] * 3:
            for at in range(3):
                rows = [["4", "5", "6"][: len(row)]] * 2
                rows = [names[: len(row)] for names in header] + rows[:at] + [row] + rows[at:]
                with pytest.raises(tr.UsageError, match=f"line {len(header) + at + 1}, column") as refusal:
                    read("\n".join(map(delimiter.join, rows)))
                assert repr(bad) in str(refusal.value)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_an_empty_field_never_shifts_or_drops_values(read, delimiter):
    for text in "1,,3\n4,5,\n", "1,\n,2\n", ",2,3\n4,5,6\n", ",\n1,2\n", "1,2\n,\n3,4\n", "a,b\n1,\n2,\n":
        with pytest.raises(tr.UsageError, match=r"line \d, column \d.* is empty"):
            read(text.replace(",", delimiter))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("value\n1,75\n2,5\n", "line 2 is '1,75' under one name.*decimal comma"),
        ("value\n3\n1,5\n2,5\n", "line 3 is '1,5' under one name"),
        ("x\n1 1.75\n2 2.5\n", "line 2 .* may be the row's number"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "line 1 has 2 fields, and the rows below it have 4"),
        ("a\tb\n1,234\t5\n", "line 2 holds '1,234', whose comma may mark decimals or thousands"),
        ("a;b\n1.234;5\n2,5;6\n", "line 3 has a comma in '2,5', and line 2 a point in '1.234'"),
        ("1,2,3\n4,5\n6,7,8\n", "line 2 has 2 fields"),
        ("1,2\n3,4,5\n6,7,8\n", "line 1 has 2 fields"),
        ("1,2,3\n4,5,6\n7", "line 3 has 1 field,"),
        ("a b\n1 2 oops\n3 4\n5 6\n", "line 2 has 3 fields"),
        ("a,b\nfailed,failed\n1,2\n", "line 2 has no numbers"),
        ("value\nfailed\n1\n", "line 2 has no numbers"),
        ("a,b\n1,2\na,b\n3,4\n", r"line 3, column 1 \('a'\) holds 'a'"),
        ('1,2\n3,"4\n5,6\n', "line 2 has a quote"),
        ("a,b\n", "no numbers"),
        ("", "no numbers"),
        ("1,2\n".encode("utf-16"), "Save it as UTF-8"),
        (IRIS, r"column 3 \('species'\) holds text, such as 'Iris setosa'.*--columns 1-2,4"),
        (IRIS.partition("\n")[2], "column 3 holds text"),
    ],
)
def test_a_table_that_is_malformed_or_ambiguous_is_refused_before_a_worker_starts(
    tmp_path, monkeypatch, text, words
):
    monkeypatch.delattr(tr, "Executor")
    (tmp_path / "a.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    with pytest.raises(tr.UsageError, match=f"a.csv: .*{words}"):
        kmeans(tmp_path / "a.csv", 1)


def test_columns_are_picked_by_name_or_number_in_the_order_given(read):
    for columns in "year,length", "4, 1", ["Year", 1], np.array([4, 1]):
        assert read(IRIS, columns=columns) == [[1936, 5.1], [1937, 7]]
    assert read(IRIS.partition("\n")[2], columns="1-2") == [[5.1, 3.5], [7, 3.2]]
    assert read("country,2020,2021\nPeru,1,2\n", columns="2021") == [[2]]
    assert read("x\n1 1.75\n2 2.5\n", columns="x") == [[1.75], [2.5]]
    assert read('"a, b",c\n1,NA\n2,\n', columns='"a, b"') == [[1], [2]]


@pytest.mark.parametrize(
    ("text", "columns", "words"),
    [
        (IRIS, "depth", "no column 'depth'.*'length', 'width'"),
        (IRIS, [0, 1], "no column '0'.*from 1 to 4"),
        (IRIS, "1-5", "no column '1-5'"),
        (IRIS, "1,length", "none twice"),
        (IRIS, [], "at least one"),
        ("a,a\n1,2\n", "a", "2 columns named 'a'"),
        ("id,2020,2021\n1,2,3\n4,5,6\n", "2,3", "line 1 has both names and numbers"),
        ("NA,NA,x\n1,2,y\n", "1-2", "line 1, column 1 holds 'NA'"),
    ],
)
def test_columns_that_cannot_be_picked_are_refused(read, text, columns, words):
    with pytest.raises(tr.UsageError, match=words):
        read(text, columns=columns)
