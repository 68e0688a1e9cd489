"""What training takes a column for, and that scoring reads it in the same way or says why not."""

import datetime
from datetime import date

import pytest

import sparktrain as st
from sparktrain.cli.app import in_flag_words
from sparktrain.files.conversion import labelled_rows
from sparktrain.files.roles import choose_roles
from sparktrain.tabular.columns import CategoryColumn, ClassLabel, DateColumn, NumberColumn
from tests.files.reading import opened, roles, rows, scored_rows, stored_columns, written


def table(tmp_path, name="data.csv", **columns):
    """Each column's values come in one string, with a bar between them."""
    lines = zip(*([key, *values.split("|")] for key, values in columns.items()), strict=True)
    return written(tmp_path, "\n".join(map("\t".join, lines)), name=name)


def rescored(tmp_path, trained, scored, **flags):
    """The first of the `scored` columns, as a model of the `trained` ones reads it."""
    labels = "|".join("y" * len(trained["a"].split("|")))
    known = stored_columns(table(tmp_path, **trained, y=labels), [*trained, "y"])[:-1]
    return [row[0] for row in scored_rows(table(tmp_path, "new.csv", **scored), known, **flags)]


@pytest.mark.parametrize(
    ("trained", "scored", "expected", "notice"),
    [
        ({"a": "1.250,50|3"}, {"a": "4.500|8.000"}, [4500, 8000], ""),
        ({"a": "1,250.50|3"}, {"a": "4.500|8,000"}, [4.5, 8000], ""),
        ({"a": "12.5|3"}, {"a": "4,500|7,25"}, [4.5, 7.25], "decimal mark ','"),
        ({"a": "1,250.50", "b": "0.5"}, {"a": "4,500", "b": "0,5"}, [4.5], "columns 'b', 'a'"),
        ({"a": "1,250.50", "b": "0,5"}, {"a": "4,500", "b": "0,5"}, [4500], ""),
        ({"a": "4500", "b": "0.5"}, {"a": "4,500", "b": "0.5"}, [4500], ""),
        ({"a": "31/01/2024"}, {"a": "01/02/2024"}, [date(2024, 2, 1)], ""),
        ({"a": "31/01/2024"}, {"a": "2024-01-02"}, [date(2024, 1, 2)], ""),
        (
            {"a": "31/01/2024|1/1/2024"},
            {"a": "01/02/2024|01/31/2024"},
            [date(2024, 1, 2), date(2024, 1, 31)],
            "date order 'mdy'",
        ),
        (
            {"a": "31/01/2024", "b": "31/01/2024"},
            {"a": "01/02/2024", "b": "01/31/2024"},
            [date(2024, 1, 2)],
            "date order 'mdy'",
        ),
        ({"a": "2024-01-31 18:00"}, {"a": "2024-01-31"}, [datetime.datetime(2024, 1, 31)], "00:00"),
        ({"a": "02134|10001"}, {"a": "02134|NA"}, ["02134", None], "look like codes"),
    ],
)
def test_scoring_reads_as_training_did_unless_the_file_proves_otherwise(
    tmp_path, capsys, trained, scored, expected, notice
):
    assert rescored(tmp_path, trained, scored) == expected
    said = capsys.readouterr().err
    assert notice in said
    assert bool(notice) == bool(said)


@pytest.mark.parametrize(
    ("trained", "scored", "message", "flags", "expected"),
    [
        ("4500", "4.500", "fraction or thousands", {"decimal": ","}, 4500),
        ("12.5", "4,500", "fraction or thousands", {"decimal": "."}, 4500),
        ("2024-01-31", "01/02/2024", "month first", {"date_order": "mdy"}, date(2024, 1, 2)),
        ("31.01.2024", "01/02/2024", "month first", {"date_order": "dmy"}, date(2024, 2, 1)),
        ("12.5", "unknown", "don't look like one", {"missing": "Unknown"}, None),
    ],
)
def test_what_training_does_not_settle_is_refused_until_a_flag_does(
    tmp_path, trained, scored, message, flags, expected
):
    with pytest.raises(st.DataError, match=message):
        rescored(tmp_path, {"a": trained}, {"a": scored})
    assert rescored(tmp_path, {"a": trained}, {"a": scored}, **flags) == [expected]


def test_the_words_for_missing_are_stored(tmp_path):
    path = table(tmp_path, a="1|-999|unknown", y="p|q|r")
    known = stored_columns(path, ["a", "y"], missing="-999,unknown")
    again = table(tmp_path, a="UNKNOWN|-999.00|2", y="unknown|p|p")
    assert scored_rows(again, known) == [(None, None), (None, "p"), (2, "p")]


def test_only_a_time_with_an_offset_depends_on_the_stored_zone(tmp_path):
    known = stored_columns(table(tmp_path, a="2024-01-31 18:00", y="p"), ["a", "y"])[:1]
    path = table(tmp_path, a="2024-01-31 18:00|2024-01-31T23:00:00Z")
    assert (
        scored_rows(path, known, "America/New_York") == [(datetime.datetime(2024, 1, 31, 18),)] * 2
    )


def test_a_year_that_has_lost_its_century_is_refused(tmp_path):
    spec = DateColumn(name="a", edges=[[-8000, 10_000]])
    with pytest.raises(st.DataError, match=r"either century.*1948 to 1997"):
        scored_rows(table(tmp_path, a="1/31/55"), [spec])


def test_a_model_that_stores_no_spelling_reads_by_the_file_alone(tmp_path):
    known = [
        NumberColumn(name="a"),
        CategoryColumn(name="b", values=["NA", "EU"]),
        ClassLabel(name="y", kind="number", values=["0", "1"]),
    ]
    path = written(tmp_path, 'A,b,y\n"4,500",NA,1.0\n?,?,0\n')
    assert scored_rows(path, known) == [(4500, "NA", 1), (None, None, 0)]


@pytest.mark.parametrize(
    ("labels", "flags", "task", "expected", "notice"),
    [
        ("0|1.0", {}, "classification", [0, 1], ""),
        ("3|4|5", {}, "classification", [3, 4, 5], "3 different whole numbers"),
        ("1.50|2.25", {}, "regression", [1.5, 2.25], ""),
        ("007|020", {}, "classification", None, "labels such as '007'"),
        ("007|020", {"task": "regression"}, "regression", [7, 20], ""),
        ("1.1|1.10", {}, "classification", None, "labels such as '1.10'"),
        ("1.1|1.20", {"task": "classification"}, "classification", None, ""),
        ("1500000000000000001|1500000000000000002", {}, "classification", None, "names of classes"),
        ("EU|NA", {}, "classification", None, "'NA', which is kept as a class"),
        ("EU|NA", {"skip_unlabelled": True}, "classification", ["EU", None], ""),
        ("EU|?", {}, "classification", ["EU", None], ""),
        ("EU|?", {"categorical": "y"}, "classification", None, "'?', which is kept"),
        ("0|NA", {}, "classification", [0, None], ""),
    ],
)
def test_labels_keep_their_identity(tmp_path, capsys, labels, flags, task, expected, notice):
    path = table(tmp_path, y=labels)
    assert [y for (y,) in rows(path, ["y"], **flags)] == (expected or labels.split("|"))
    said = capsys.readouterr().err
    assert (notice in said, bool(said)) == (True, bool(notice))
    assert roles(path, ["y"], **flags).task == task


def test_rows_with_no_label_are_shown_with_the_way_out(tmp_path):
    with opened(table(tmp_path, a="1|2", y="p|null"), ["a", "y"]) as source:
        conversion = choose_roles(source, "UTC").conversion
        with pytest.raises(st.DataError, match=r"\[2.0, None\].*'null' is a class, train with"):
            labelled_rows(source, conversion, ["y"])


def test_codes_and_free_text_get_their_roles_unless_a_flag_says_otherwise(tmp_path, capsys):
    columns = {
        "zip": "02134|10001|K1A|" * 3 + "60601",
        "note": "|".join(f"this is the note of row {n}" for n in range(10)),
        "answer": "|".join(["I do not agree at all", "I agree with all of it"] * 5),
        "count": "|".join(f"{n:03}" for n in range(10)),
        "y": "|".join("pq" * 5),
    }
    path = table(tmp_path, **columns)
    chosen = roles(path, list(columns))
    assert (chosen.categorical, chosen.text) == (["zip", "count"], ["note"])
    said = capsys.readouterr().err
    assert "categories in the columns 'zip', 'count'. If they are amounts, give --numeric" in said
    assert "look like free text" in said
    chosen = roles(path, list(columns), numeric="count", categorical="note", text="answer")
    assert (chosen.categorical, chosen.text) == (["zip", "note"], ["answer"])
    assert chosen.conversion.spellings["count"].kind == "number"


def test_advice_names_flags_and_leaves_the_users_own_text():
    message = "Column 'textCols' has Spark's \"it's textCols\". List it in textCols."
    assert in_flag_words(message) == message.replace("in textCols", "in --text")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$56.7M|$930K|$1.2B|$12|($4.5m)|-$2bn", [56.7e6, 930e3, 1.2e9, 12, -4.5e6, -2e9]),
        ("56,7 M€|930 k€|€1,5 Mio.|£3 million", [56.7e6, 930e3, 1.5e6, 3e6]),
        ("950|1.2K|3.4M|10k", [950, 1200, 3.4e6, 1e4]),
        ("Aug-62|jan-05|Sep/99", [date(1962, 8, 1), date(2005, 1, 1), date(1999, 9, 1)]),
        ("1962-08|1962/09|10/1962", [date(1962, 8, 1), date(1962, 9, 1), date(1962, 10, 1)]),
        ("August 1962|Sept. 1962|Oct '62", [date(1962, month, 1) for month in (8, 9, 10)]),
        ("5m|10m|20m", None),
        ("1B|2B|3B|SS", None),
        ("2010-11|2011-12|2012-13", None),
        ("Aug 12|Aug 13", None),
    ],
)
def test_amounts_and_months_are_read_as_meant_and_names_stay_names(tmp_path, text, expected):
    path = table(tmp_path, a=text, y="|".join("p" * len(text.split("|"))))
    assert [a for a, _ in rows(path, ["a", "y"])] == (expected or text.split("|"))


def test_a_spreadsheets_serial_dates_get_a_notice_and_a_model_of_dates_refuses_them(
    tmp_path, capsys
):
    path = table(tmp_path, a="45292|45300.5", b="45292|61000", y="p|q")
    assert rows(path, ["a", "b", "y"])[0] == (45292, 45292, "p")
    assert "in column 'a'. If they are a spreadsheet's dates" in capsys.readouterr().err
    rows(path, ["a", "b", "y"], numeric="a")
    assert capsys.readouterr().err == ""
    with pytest.raises(st.DataError, match="'45292' looks like a spreadsheet's serial number"):
        rescored(tmp_path, {"a": "2024-01-31"}, {"a": "45292"})


def test_numbers_with_a_unit_get_a_notice(tmp_path, capsys):
    assert rows(table(tmp_path, a="12.5 kg|3 kg", y="p|q"), ["a", "y"])[0] == ("12.5 kg", "p")
    assert "in column 'a'. If they are amounts, remove the unit" in capsys.readouterr().err
