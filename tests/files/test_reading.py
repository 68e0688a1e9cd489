"""Files as people save them give the clean file's rows, or a message that names the cause."""

import contextlib
import datetime
import gzip
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import sparktrain as st
from sparktrain.files.on_spark import SparkReader
from tests.files.reading import opened, rows, written

CLEAN = """net.price,the `name`,sold on,label
1234.5,"a ""big"", one",2024-01-31,yes
,b,2024-02-03,no
-0.25,,2023-12-01,no
"""
NAMES = ["net.price", "the `name`", "sold on", "label"]
ROWS = [
    (1234.5, 'a "big", one', datetime.date(2024, 1, 31), "yes"),
    (None, "b", datetime.date(2024, 2, 3), "no"),
    (-0.25, None, datetime.date(2023, 12, 1), "no"),
]


def dates(*spelled):
    text = CLEAN
    for old, new in zip(("2024-01-31", "2024-02-03", "2023-12-01"), spelled, strict=True):
        text = text.replace(old, new)
    return text


def separated(by):
    return CLEAN.replace(",", by).replace(f'""{by} one', '"", one')


VARIANTS = {
    "clean": CLEAN,
    "bars": separated("|"),
    "a named separator": "sep=;\n" + separated(";"),
    "a separator after the header alone": CLEAN.replace("label\n", "label,\n"),
    "a separator after each row alone": CLEAN.replace("yes\n", "yes,\n").replace("no\n", "no,\n"),
    "joined files": CLEAN.replace("yes\n", "yes\n\ufeff" + CLEAN.splitlines()[0] + "\n"),
    "a header again in quotes": CLEAN.replace(
        "yes\n", 'yes\n"Net.Price","the `name`","sold on","Label"\n'
    ),
    "decimal commas": separated(";").replace("1234.5", "1.234,5").replace("0.25", "0,25"),
    "full-width digits": CLEAN.replace("1234.5", "\uff11\uff12\uff13\uff14\uff0e\uff15"),
    "tabs": separated("\t"),
    "spaces": separated(" , "),
    "missing words": CLEAN.replace("\n,b", "\nNA,b").replace(",,", ",?,"),
    "blank rows": CLEAN.replace("yes\n", "yes\n\n,,,\n  \n"),
    "blank rows in quotes": CLEAN.replace("yes\n", 'yes\n""," ","",""\n'),
    "titles": "Sales by label\nExported today,,,\n\n" + CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("yes\n", '"yes"\r\n\r\n'),
    "mac": CLEAN.replace("\n", "\r"),
    "trailing minus": CLEAN.replace("-0.25", "0.25-"),
    "upper case": CLEAN.replace("net.price", "NET.PRICE").replace("label", "Label"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "money": CLEAN.replace("1234.5", '"$1,234.50"').replace("-0.25", "($0.25)"),
    "day first": dates("31.01.2024", "3/2/2024", "01-12-23"),
    "month first": dates("1/31/2024", "2/3/2024", "12/1/2023"),
    "month names": dates("31-JAN-2024", '"February 3, 2024"', "1 Dec 2023"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(tmp_path, variant):
    assert rows(written(tmp_path, VARIANTS[variant]), NAMES) == ROWS


def test_no_header_a_junk_line_and_another_encoding(tmp_path):
    path = written(tmp_path, "|junk\n1, caf\u00e9\n2, x\n3, y\n", "cp1252", "people.data")
    with pytest.raises(st.DataError, match="--encoding"):
        rows(path, ["a", "b"])
    with pytest.raises(st.DataError, match="--columns"):
        rows(path, ["a", "b"], encoding="windows-1252")
    found = rows(path, ["a", "b"], encoding="windows-1252", columns="a,b")
    assert found == [(1, "caf\u00e9"), (2, "x"), (3, "y")]


def test_a_separator_outside_ascii(tmp_path):
    path = written(tmp_path, 'a§b\n1§"x§y"\n2§ z\n')
    assert rows(path, ["a", "b"], delimiter="§") == [(1, "x§y"), (2, "z")]


def test_many_columns(tmp_path):
    names = [f"x{at}" for at in range(40)]
    path = written(tmp_path, ",".join(names) + "\n" + ",".join(["1"] * 40))
    assert rows(path, names) == [(1,) * 40]


def test_times_of_day(tmp_path):
    path = written(
        tmp_path, "at,x\n2024-01-31T13:05:00,1\n1/31/2024 1:05 PM,2\n2024-01-31 13:05:00.0,3\n"
    )
    assert [at for at, _ in rows(path, ["at", "x"])] == [datetime.datetime(2024, 1, 31, 13, 5)] * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a,b\n" + "".join(f"{n},x\n" for n in range(20)) + "many,x\n",
            "'a' holds numbers.*'many'",
        ),
        ("a,b\n0,x\n1,x\n1,x\n#DIV/0!,x\n", "'a' holds numbers.*'#DIV/0!'"),
        ("a,b\n1,x\n2,x,3\n4,x\n5,x\n", "'2,x,3' doesn't have 2 values"),
        ("a,b\n1,x\n2\n4,x\n", "'2' doesn't have 2 values"),
        ("a,b\n1/2/2024,x\n3/4/2024,x\n", "--date-order"),
        ("a,b\n2024-02-30,x\n", "'2024-02-30', which is no date"),
        ("a,b\n45292,x\n45293,x\n13/01/2024,x\n14/01/2024,x\n", "'45292' looks like a spreadsheet"),
        ("a;b\n1,234;x\n5,678;x\n", "--decimal"),
        ("a,A,b\n1,2,3\n", "2 columns are named 'a'"),
        ('a,b\n12.5,x\n"12,5",x\n', "mixes decimal marks"),
        ("a,b\n31/1/2024,x\n1/31/2024,x\n", "mixes date orders"),
        ('a,b\n1,x\n2,"cut of', "data.csv:3, the line '2,\"cut of' opens a quote"),
        ("\n\n", "has no rows"),
        ("a,b,c\n1,x,y\nc,B,a\ny,x,2\n", "data.csv:3, the line 'c,B,a' is another header"),
        ("a,b,\n" + "1,x,\n" * 300 + "1,x,y\n", "data.csv:302.* a column with no name"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, text, message):
    with pytest.raises(st.DataError, match=message):
        rows(written(tmp_path, text), ["a", "b"])


@pytest.mark.slow
def test_other_formats(spark, tmp_path):
    frame = spark.createDataFrame([(1.0, "x")], ["a", "b"])
    frame.write.parquet(str(tmp_path / "folder"))
    frame.createOrReplaceTempView("in_the_catalog")
    frame.createOrReplaceGlobalTempView("numbers")  # which is also a spreadsheet's suffix
    lines = written(tmp_path, '{"a": 1, "b": "x"}\n\n', name="rows.jsonl")
    for source in (tmp_path / "folder", "in_the_catalog", "global_temp.numbers", lines):
        assert rows(source, ["a", "b"]) == [(1, "x")]
    ((vector, label),) = rows(written(tmp_path, "1 2:5\n", name="x.libsvm"), ["features", "label"])
    assert (label, vector.toArray().tolist()) == (1, [0, 5])
    with pytest.raises(st.DataError, match="not one JSON object"):
        rows(written(tmp_path, '{"a": 1}\n{"a": \n', name="cut.jsonl"), ["a"])


@pytest.mark.parametrize(
    ("later", "line_end"), [("x", "\n"), ('"x, quoted"', "\n"), ("x", "\r\n"), ("x", "\r")]
)
def test_a_quote_that_is_never_closed_is_shown_and_swallows_no_rows(tmp_path, later, line_end):
    values = {210: '"big', 300: later}
    lines = ["a,b", *(f"{n},{values.get(n, 'x')}" for n in range(1, 345))]
    with pytest.raises(st.DataError, match="""line '210,"big' opens a quote"""):
        rows(written(tmp_path, line_end.join(lines)), ["a", "b"])


def test_a_quoted_value_may_hold_line_breaks(tmp_path, capsys):
    text = 'a,b\n1,"two\n\nlines ""quoted""" \n2,5" nails\n3,x\n'
    expected = [(1, 'two\n\nlines "quoted"'), (2, '5" nails'), (3, "x")]
    assert rows(written(tmp_path, text), ["a", "b"]) == expected
    assert capsys.readouterr().err == ""
    two_strays = written(tmp_path, 'a,b\n1,"big\n2,x\n3,5"\n4,x\n', name="strays.csv")
    assert len(rows(two_strays, ["a", "b"])) == 2
    assert """'1,"big' on holds lines that look like rows""" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ('  a    b\n1.5   "x y"  \n 20   z\n', {}),
        ('1.5   \t"x y"\n20\t\tz\n', {"columns": "a,b"}),
        ("a b\tc\ta\tb\n0\t0\t1.5\tx y\n0\t0\t20\tz\n", {}),
        ("b,a\nx y,1.5\nz,20\n", {"columns": "a,b"}),
    ],
)
def test_spaces_separate_only_if_nothing_else_does(tmp_path, text, flags):
    assert rows(written(tmp_path, text), ["a", "b"], **flags) == [(1.5, "x y"), (20, "z")]


def test_a_single_column_keeps_its_commas_and_spaces(tmp_path):
    path = written(tmp_path, "a\n1,5\n1 200,25\n")
    assert rows(path, ["a"], task="regression") == [(1.5,), (1200.25,)]


def test_a_row_that_equals_a_header_of_numbers_is_kept(tmp_path):
    assert rows(written(tmp_path, "0,1\n0,1\n1,0\n"), ["0", "1"]) == [(0, 1), (1, 0)]


@pytest.mark.parametrize("times", [("18.00.00", "09.30.00"), ("6:00 PM", "9:30")])
def test_a_time_with_no_date_is_the_hours_since_midnight(tmp_path, times):
    path = written(tmp_path, "at,b\n{},x\n{},y\n".format(*times))
    assert rows(path, ["at", "b"]) == [(18, "x"), (9.5, "y")]


OBJECTS = [{"a": 1, "b": "x"}, {"b": "y", "a": "2,5"}]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n".join(map(json.dumps, OBJECTS)),
        json.dumps(OBJECTS, indent=2),
        "\n".join(json.dumps(one, indent=2) for one in OBJECTS),
    ],
)
def test_json_however_it_is_laid_out(tmp_path, text):
    assert rows(written(tmp_path, text, name="x.json"), ["a", "b"]) == [(1, "x"), (2.5, "y")]


@pytest.mark.parametrize(
    ("name", "suffix"), [("data [1]", "csv"), ("_data", "parquet"), ("export 12:30", "parquet")]
)
def test_a_file_may_have_any_name(by_either, tmp_path, name, suffix):
    write = pq.write_table if suffix == "parquet" else pyarrow.csv.write_csv
    for stem, number in (("data 1", 2), (name, 1)):
        with (tmp_path / f"{stem}.{suffix}").open("wb") as file:
            write(pa.table({"a": [number]}), file)
    assert rows(tmp_path / f"{name}.{suffix}", ["a"], task="regression") == [(1,)]


def test_each_file_of_a_folder_is_read_by_its_own_header(by_either, tmp_path, capsys):
    parts = {
        "0.csv": "",
        "1.csv": 'a,b,c,\n1,"p\r\n\r\nč",q,\n',
        "2.csv": "Sales\nC;A;B\ns;2;r",
        "sub/3.csv": "a,b,c\n3,t,u\n",
    }
    for name, text in parts.items():
        written(tmp_path, text, "utf-16", name)
    (tmp_path / "4.csv.gz").write_bytes(gzip.compress("b,a,c\nv,4,w\n".encode("utf-16")))
    (tmp_path / "_SUCCESS").touch()
    found = rows(tmp_path, ["a", "b", "c"], encoding="utf-16", features=None)
    assert sorted(found) == [(1, "p\r\n\r\nč", "q"), (2, "r", "s"), (3, "t", "u"), (4, "v", "w")]
    said = capsys.readouterr().err
    assert "Skipped a line above the data: 'Sales'" in said
    written(tmp_path, "a,b,d\n5,x,y\n", "utf-16", "5.csv")
    with pytest.raises(st.DataError, match=r"1\.csv and .*5\.csv has the column 'c'"):
        rows(tmp_path, ["a", "b", "c"], encoding="utf-16")
    written(tmp_path, "5,x,y\n", "utf-16", "5.csv")
    with pytest.raises(st.DataError, match=r"5\.csv has no column 'a'.*--columns"):
        rows(tmp_path, ["a", "b", "c"], encoding="utf-16")


def test_a_row_may_have_the_names_of_its_two_columns(tmp_path):
    path = written(tmp_path, "home,away\nred,blue\naway,home\nred,blue\n")
    assert rows(path, ["home", "away"]) == [("red", "blue"), ("away", "home"), ("red", "blue")]


def test_a_column_with_no_name_gets_one(tmp_path):
    with opened(written(tmp_path, ",a,b,\n0,x,y,\n"), ["a", "b"]) as source:
        assert source.rows.to_pylist() == [{"column_1": "0", "a": "x", "b": "y"}]


def test_the_names_of_folders_are_columns(by_either, tmp_path):
    table = tmp_path / "above=1" / "table"
    written(table, "a\n1\n", name="year=2023/kind=x%2Fy/part.csv")
    written(table, "a\n2\n", name="year=2024/kind=__HIVE_DEFAULT_PARTITION__/_part.csv")
    written(table, "a\n3\n", name="_temporary/part.csv")
    found = rows(table, ["a", "year", "kind"], features=None)
    assert sorted(found) == [(1, 2023, "x/y"), (2, 2024, None)]


def test_a_commands_own_output_is_no_part_of_its_data(by_either, tmp_path):
    for name in ("rows", "scored/part"):
        written(tmp_path, '{"a": 1}', name=f"{name}.jsonl")
    for out in (tmp_path / "scored", tmp_path):
        expected = [(1,)] * (2 if out == tmp_path else 1)
        assert rows(tmp_path, ["a"], task="regression", out=str(out)) == expected


def test_output_inside_data_that_only_spark_can_list_is_refused(spark, tmp_path):
    written(tmp_path, '{"a": 1}', name="table/scored/part.jsonl")
    with opened(tmp_path / "table", ["a"]) as source, contextlib.ExitStack() as resources:
        job = replace(source.options, out=str(tmp_path / "table/scored"))
        with pytest.raises(st.DataError, match="would be read as rows"):
            SparkReader(lambda: spark, resources, True).read(job.data, job, ["a"], 0)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_folder_means_all_of_its_rows(by_either, tmp_path, suffix):
    def write(name, a):
        path = written(tmp_path, json.dumps({"a": a}), name=f"{name}.{suffix}")
        if suffix == "parquet":
            pq.write_table(pa.table({"a": [a]}), path)

    for a, name in enumerate(["plain/0", "plain/sub/1", "parts/k=5/2", "parts/k=6/3"]):
        write(name, a)
    assert sorted(rows(tmp_path / "plain", ["a"], task="regression")) == [(0,), (1,)]
    if by_either == "spark":
        assert sorted(rows(tmp_path / "parts", ["k", "a"], task="regression")) == [(5, 2), (6, 3)]
        write("parts/4", 4)
        with pytest.raises(st.DataError, match=r"4\.\w+ is outside the partitions"):
            rows(tmp_path / "parts", ["a"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("_delta_log/00000.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("book.XLSX", "spreadsheet"),
        ("rows.csv.zip", "archive"),
        ("part-0.snappy.orc", "ORC"),
    ],
)
def test_a_format_that_we_would_misread_is_refused_by_name(by_either, tmp_path, name, message):
    written(tmp_path, "a,b\n1,x\n", name="table/k=1/part.csv")
    written(tmp_path, "{}", name=f"table/{name}")
    pattern = "tabl[e]" if by_either == "spark" else "table"  # which only Spark can list
    with pytest.raises(st.DataError, match=message):
        rows(tmp_path / pattern, ["a", "b"])


def test_a_value_of_only_quotes_or_separators_is_no_blank_row(tmp_path):
    assert rows(written(tmp_path, 'a\n","\n""""\n""\nx\n'), ["a"]) == [(",",), ('"',), ("x",)]


def test_a_file_of_many_blocks_keeps_its_rows_and_their_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr("sparktrain.files.delimited.CHUNK_BYTES", 50)
    monkeypatch.setattr("sparktrain.files.text.CHUNK_BYTES", 7)
    text = "a,b\r\n" + "".join(f'{n},"é\n{n}x"\r\n' for n in range(300))
    assert rows(written(tmp_path, text), ["a", "b"]) == [(n, f"é\n{n}x") for n in range(300)]
    with pytest.raises(st.DataError, match=r"data\.csv:602, the line '1,2,3'"):
        rows(written(tmp_path, text + "1,2,3"), ["a", "b"])
