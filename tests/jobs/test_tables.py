import bz2
import gzip
import io

import numpy as np
import pytest

import tensorrelay as tr
from tensorrelay.jobs import kmeans
from tensorrelay.jobs._inputs import Input
from tensorrelay.jobs._table import Options

TABLE = [[2.5, -1], [-1, 2]]
IRIS = "length,width,species,year\n5.1,3.5,Iris setosa,1936\n7,3.2,Iris versicolor,1937\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="a.csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return Input(tmp_path / name, "data", Options(**options))._data.tolist()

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
        "2,5000;-1\n-1;2\n",
        '"1" 2.5 -1\n"1.1" -1 2\n',
        "2.5\t\t-1\n-1\t2\n",
        "x y # units are 1 m\n2.5 -1\n-1 2\n",
        "Table 1\na b\n2.5 -1\n-1 2\n",
        "Results at step 100\n2.5 -1\n-1 2\n",
        '"","2019","2020"\n"1",2.5,-1\n"2",-1,2\n',
        ",2019,2020\n0,2.5,-1\n1,-1,2\n",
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
        "sep=,\n2.5,-1\n-1,2\n",
        "Results\t\n\t\n2.5\t-1\n-1\t2\n",
        "x (m)  y (m)\n2.5 -1\n-1 2\n",
        "  2.5D+00 -1.0D+00\n -1.0d0 0.2D+01\n",
        "########\n### A title ###\n#X Y\n2.5 -1\n# 3 4\n# why?\n-1 2\n",
        "########\n# a,b\n2.5,-1\n# 3,4\n#todo\n-1,2 #note\n",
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


@pytest.mark.parametrize(
    "above",
    [
        "2020-01,2020-02",
        "25%,50%",
        "0-10,10-20",
        "08:00,09:00",
        "_1,_2",
        "1d,2d",
        '"1","2"',
        "Sales, 2020\na,b",
        "Sales, 2020\n\na,b",
        "2020\na,b",
        '"Iris" data set\na,b',
    ],
)
def test_a_header_needs_no_letters_and_a_title_may_hold_anything(read, above):
    assert read(f"{above}\n2.5,-1\n-1,2\n") == TABLE


@pytest.mark.parametrize(
    ("text", "columns", "first", "rest"),
    [
        ("country,2019,2020\nPeru,1,2\n", "2-3", [2019, 2020], [[1, 2]]),
        ("0,1,label\n1.5,2.5,a\n", "1-2", [0, 1], [[1.5, 2.5]]),
        ("0,1,2\n1.5,2.5,7\n", None, [0, 1, 2], [[1.5, 2.5, 7]]),
        ("0 1 2\n5 6 7\n", None, [0, 1, 2], [[5, 6, 7]]),
        ("0\n1.5\n2.5\n", None, [0], [[1.5], [2.5]]),
        ("2019,2020\n1.5,2.5\n", None, [2019, 2020], [[1.5, 2.5]]),
    ],
)
def test_a_first_line_that_reads_two_ways_is_refused_until_header_says_which(
    read, text, columns, first, rest
):
    with pytest.raises(tr.UsageError, match=r"line 1 .* a header or a row.*--header or --no-header"):
        read(text, columns=columns)
    assert read(text, columns=columns, header=True) == rest
    assert read(text, columns=columns, header=False) == [first, *rest]


def test_header_says_whether_a_line_that_is_one_name_short_is_a_title(read):
    assert read("x\n1 1.5\n1.1 2.5\n", header=True) == [[1.5], [2.5]]
    assert read("x\n1 1.5\n1.1 2.5\n", header=False) == [[1, 1.5], [1.1, 2.5]]


def test_decimal_says_which_mark_is_decimal_and_the_other_marks_thousands(read):
    text = "a;b\n1.234;12\n987;3\n"
    assert read(text, decimal=",") == [[1234, 12], [987, 3]]
    assert read(text, decimal=".") == [[1.234, 12], [987, 3]]
    assert read("a;b\n1.234.567,5;1,250\n", decimal=",") == [[1234567.5, 1.25]]
    assert read('a,b\n"1,234.5",2\n', decimal=".") == [[1234.5, 2]]
    for name in "value", "Gewicht, kg":
        assert read(f"{name}\n1,75\n2,5\n", decimal=",") == [[1.75], [2.5]]
    with pytest.raises(tr.UsageError, match=r"line 2, column 1 .* holds '1.5'"):
        read("a;b\n1.5;2\n", decimal=",")


def test_a_row_that_starts_with_a_hash_in_a_column_of_text_is_read(read):
    for tag in "#ff0000", "#1":
        assert read(f"tag,x,y\n{tag},2.5,-1\n{tag},-1,2\n", columns="x,y") == TABLE
        assert read(f"{tag},2.5,-1\nb,-1,2\n", columns="2-3", header=False) == TABLE
    assert read('x,y,t\n2.5,-1,"a\n#b"\n-1,2,c\n', columns="x,y") == TABLE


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
    [
        "#N/A",
        "#DIV/0!",
        "########",
        "#NAME?",
        "#YOK",
        "#Н/Д",
        "##",
        "#HIÁNYZIK",
        "NA",
        "n/a",
        "NaN",
        "-inf",
        "?",
        "1e999",
        "*****",
        "2*1.5",
        "1.0Q+00",
        "1.#QNAN",
        "-nan(ind)",
        "\\N",
        "-100.000-200.000",
    ],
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
        ("value\n1,75\n2,5\n", "line 2 is '1,75', under one name.*--decimal ,"),
        ("value\n3\n1,5\n2,5\n", "line 3 is '1,5', under one name"),
        ("x\n1 1.75\n2 2.5\n", "line 1 .* leaves out a column of row numbers.*--no-header"),
        ("x\n99999 1.75\n1e+05 2.5\n", "column of row numbers"),
        ("Gewicht, kg\n1,75\n2,5\n", "line 2 is '1,75', under one name"),
        ("a;b\n1.234;12\n987;3\n12.500;7\n", "line 2 holds '1.234', whose '.' may mark.*--decimal"),
        ("1,2\n#3,4\n5,6\n", "line 2, column 1 holds '#3'.*start the line with '# '"),
        ("a;b\n1;2\n#Н/Д;3\n4;5\n".encode("cp1251"), "line 3, column 1"),
        ("a\tb\n1\t2\n#\t3\n4\t5\n", "line 3, column 1"),
        ("-100.000-200.000\n1 2\n3 4\n", "line 1 .* has 1 field"),
        ("**************\n1 2\n3 4\n", "line 1 .* has 1 field"),
        ("1,2\n1_0,3\n", "line 2, column 1 holds '1_0'"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "line 1 is 'a,b', which has 2 fields where the table has 4"),
        ("a\tb\n1,234\t5\n", "line 2 holds '1,234', whose ',' may mark decimals or thousands"),
        ("a;b\n1.234;5\n2,5;6\n", "line 3 holds '2,5', and line 2 holds '1.234'"),
        ("1,2,3\n4,5\n6,7,8\n", "line 2 .* has 2 fields"),
        ("1,2\n3,4,5\n6,7,8\n", "line 1 .* has 2 fields"),
        ("1,2,3\n4,5,6\n7", "line 3 .* has 1 field "),
        ("a b\n1 2 oops\n3 4\n5 6\n", "line 2 .* has 3 fields"),
        ("a,b\nfailed,failed\n1,2\n", "line 2, column 1 .* holds 'failed'"),
        ("value\nfailed\n1\n", "line 2 .* a header or a bad row"),
        ("a,b\n1,2\na,b\n3,4\n", r"line 3, column 1 \('a'\) holds 'a'"),
        ('1,2\n3,"4\n5,6\n', "line 2 has a quote"),
        ("a,b\n", "no numbers"),
        ("", "no numbers"),
        ("1,2\n".encode("utf-16"), "Save it as UTF-8"),
        (IRIS, r"column 3 \('species'\) holds text, such as 'Iris setosa'.*--columns 1-2,4"),
        ("5.1,setosa\n4.9,setosa\n", "line 1, column 2 holds text"),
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
    assert read(IRIS.partition("\n")[2], columns="1-2", header=False) == [[5.1, 3.5], [7, 3.2]]
    assert read("country,2020,2021\nPeru,1,2\n", columns="2021") == [[2]]
    assert read("x\n1 1.75\n2 2.5\n", columns="x") == [[1.75], [2.5]]
    assert read("x,y,note\n1,2,checked\n" + "3,4,\n" * 30, columns="x") == [[1]] + [[3]] * 30
    assert read('"a, b",c\n1,NA\n2,\n', columns='"a, b"') == [[1], [2]]


@pytest.mark.parametrize(
    ("text", "columns", "words"),
    [
        (IRIS, "depth", "no column 'depth'.*'length', 'width'"),
        (IRIS, [0, 1], "no column '0'.*from 1 to 4"),
        (IRIS, "1-5", "no column '1-5'"),
        (IRIS, "1,length", "none twice"),
        (IRIS, [], "at least one"),
        ("a,a,b\n1,2,3\n", "a", "2 columns named 'a'"),
        ("id,2020,2021\n1,2,3\n4,5,6\n", "2,3", "line 1 .* a header or a row"),
        ("NA,NA,x\n1,2,x\n", "1-2", "line 1, column 1 holds 'NA'"),
    ],
)
def test_columns_that_cannot_be_picked_are_refused(read, text, columns, words):
    with pytest.raises(tr.UsageError, match=words):
        read(text, columns=columns)
