import io

import numpy as np
import pandas as pd
import pytest

import bhmopt as bo
from bhmopt.data.cells import labelled
from bhmopt.data.dataset import Dataset
from bhmopt.data.tables import numeric_table, paired_tables


def read(text):
    return pd.read_csv(io.StringIO(text), sep=";")


@pytest.mark.parametrize(
    "text",
    [
        "a;b\n1.5;2\n;\n-3.25;4\n;\n",
        "a;b\n1,5;2\n-3,25;4\n",
        " a ;b \n 1.5 ;2\n\N{MINUS SIGN}3.25;4\n ; \n",
        "a;b;a\n1.5;2;1.5\n-3.25;4;-3.25\n",
        ";a;b;\n0;1.5;2;\n1;-3.25;4;\n",
    ],
)
def test_untidy_files_give_the_clean_table(text):
    table = numeric_table(read(text), "X")
    assert table.to_dict("list") == {"a": [1.5, -3.25], "b": [2, 4]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1;2\n;4\n", "'a' of X has no value .* row 1"),
        ("a;b\n1;2\n3;high\n", "'b' of X has 'high' in row 1"),
        ("a;b\n1,500;2\n2,250;4\n", "'a' of X has '1,500' in row 0"),
        ("a;b\n1,5;2\n2.25;4\n", "'a' of X has '1,5' in row 0"),
        ("a;b;a\n1;2;3\n", "'a' twice"),
        ("a;b;a \n1;2;3\n", "'a' twice"),
        ("a;b\n1;inf\n", "'b' of X is infinite in row 0"),
        ("a;c\n1;2\n", "lacks the column 'b'"),
        ("a;b\n", "no rows"),
    ],
)
def test_ambiguous_files_name_the_cause(text, message):
    with pytest.raises(bo.DataError, match=message):
        numeric_table(read(text), "X", columns=["a", "b"])


def test_columns_that_are_not_asked_for_are_not_judged():
    assert numeric_table(read("note;a;note\nok;1;\n;2;x\n"), "X", columns=["a"])["a"].tolist() == [1, 2]


def test_rows_are_never_paired_by_guesswork():
    X, Y = pd.DataFrame({"a": [1.0, 2, 3]}), pd.DataFrame({"y": [4.0, 5, 6]})
    with pytest.raises(bo.DataError, match="row 0 of X stands beside row 2 of Y"):
        paired_tables(X, Y[::-1])
    with pytest.raises(bo.DataError, match="Row 2 is in only one"):
        paired_tables(X, Y[:2])
    with pytest.raises(bo.DataError, match=r"'a' of X has no value .* row 1"):
        paired_tables(X.replace(2, np.nan), Y)
    x, y = paired_tables(X.replace(2, np.nan), Y["y"].replace(5, np.nan))
    assert (x["a"].tolist(), y["y"].tolist()) == ([1, 3], [4, 6])


def test_a_name_that_ends_in_a_decimal_is_no_duplicate():
    table = read("PM2;PM2.5;d0;d0.25\n1;2;3;4\n")
    assert numeric_table(table, "X").iloc[0].to_dict() == {"PM2": 1, "PM2.5": 2, "d0": 3, "d0.25": 4}
    assert numeric_table(table, "X", columns=["PM2"]).iloc[0].tolist() == [1]
    with pytest.raises(bo.DataError, match="'a' twice"):
        numeric_table(read("a;a;a\n1;1;2\n"), "X")


@pytest.mark.parametrize("text", ["on;b\nTrue;1\n;\nFalse;2\n", "on;b\n TRUE;1\n ;\nfalse ;2\n"])
def test_true_and_false_are_numbers_beside_an_empty_row(text):
    rows = Dataset.of(read(text), read(text)[["b"]])
    assert (rows.x["on"].tolist(), rows.levels) == ([1, 0], {})


def with_column(cells):
    X = pd.DataFrame({"c": cells * 2, "x": np.arange(2.0 * len(cells))})
    return X, X[["x"]]


@pytest.mark.parametrize(
    "cells", [["Pt", "Pd ", " Pt"], ["R1", "R2"], ["4A", "5A", "13X"], ["2-propanol", "n  hexane"]]
)
def test_text_is_categorical(cells):
    rows = Dataset.of(*with_column(cells))
    tidy = [" ".join(cell.split()) for cell in cells]
    assert rows.levels == {"c": tuple(sorted(set(tidy)))}
    assert labelled(rows.x, rows.levels)["c"].tolist() == tidy * 2


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2.O", "3"], "'2.O' in row 1, which is not a number"),
        (["1,5", "broken", "broken"], "'broken' in row 1"),
        (["1,500", "2,250"], "unclear what commas"),
        (["1.234,5", "2.345,6"], "'1.234,5' in row 0"),
        (["12 kg", "500 g"], "'12 kg' in row 0"),
        (["12kg", "15kg"], "'12kg' in row 0"),
        (["5%", "7%"], "'5%' in row 0"),
        (["2024-01-01", "2024-01-02"], "not a number"),
        (["True", "Flase"], "not a number"),
        (["Pt", "PT"], "differ only in their capitals"),
        ([f"sample {k}" for k in range(60)], "60 different texts"),
        (["Pt", " "], "no value .* row 1"),
    ],
)
def test_badly_typed_numbers_never_become_levels(cells, message):
    with pytest.raises(bo.DataError, match=f"'c' of X .*{message}"):
        Dataset.of(*with_column(cells))


def test_numbers_are_levels_only_on_request():
    X, Y = with_column(["1,5", "2,5"])
    assert Dataset.of(X, Y).x["c"].tolist() == [1.5, 2.5] * 2
    X, Y = with_column([304.0, 316.0])
    assert Dataset.of(X.astype({"c": "category"}), Y).levels == {"c": ("304", "316")}


def test_runs_are_a_column_an_index_level_or_a_label_for_each_row():
    log = read("batch ;x;y\nB ;1;2\n;;\nA;3;4\n B;5;6\n")
    X, Y, labels = log[["x"]], log[["y"]], log["batch "]
    indexed = log.set_index(labels.rename("batch").fillna(""))
    for rows in (
        Dataset.of(log[["batch ", "x"]], Y, runs="batch"),
        Dataset.of(X, Y, runs=labels),
        Dataset.of(X, Y, runs=list(labels)),
        Dataset.of(indexed[["x"]], indexed[["y"]], runs="batch"),
    ):
        assert (rows.run.tolist(), rows.labels) == ([1, 0, 1], ("A", "B"))
        assert (rows.x.to_dict("list"), rows.positions.tolist()) == ({"x": [1, 3, 5]}, [0, 2, 3])
    for runs, message in (("lot", "'lot'"), ([1, 2], "each of its 4 rows"), ([1, 1, None, 2], "row 2")):
        with pytest.raises(bo.DataError, match=message):
            Dataset.of(X, Y, runs=runs)
