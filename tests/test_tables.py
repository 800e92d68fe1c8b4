import io

import numpy as np
import pandas as pd
import pytest

import bhmopt as bo
from bhmopt.tables import numeric_table, paired_tables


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
