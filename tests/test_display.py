"""Results and errors print on any stream, such as Windows' redirected output."""

import ast
import io
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bhmopt as bo
from bhmopt.errors import printable

X = pd.DataFrame({"ΔT (°C)": np.arange(8.0)})
Y = pd.DataFrame({"y": np.sin(np.arange(8.0))})


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "utf-8"])
def test_results_and_errors_print_with_users_own_symbols(encoding):
    line = bo.fit_affine(X, Y)
    with pytest.raises(bo.DataError) as error:
        line.predict({"µ→": [1]})
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    with redirect_stdout(stream):
        print(line, [line], line.predict(X), error.value)
    stream.seek(0)
    name = {"ascii": r"\u0394T (\xb0C)", "cp1252": r"\u0394T (°C)", "utf-8": "ΔT (°C)"}[encoding]
    assert stream.read().count(name) == 3


def test_every_text_of_the_package_prints_as_ascii():
    others = []
    for path in Path(bo.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        others += [
            f"{path.name}: {text}"
            for text in texts
            # Figures draw any symbol, and a lone symbol or a pattern is for reading users' text.
            if isinstance(text, str) and path.name != "plots.py" and " " in text
            if not printable(text).isascii()
        ]
    assert not others
