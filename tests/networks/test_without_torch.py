"""PyTorch is an extra, which only training needs."""

import re
import sys

import numpy as np
import pytest

import bhmopt as bo


def test_fit_bnn_names_the_command_and_fit_affine_works(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    x = np.linspace(0, 1, 50)
    y = 1 + 2 * x + np.random.default_rng(0).normal(0, 0.01, 50)
    with pytest.raises(bo.FitError, match=re.escape('pip install ".[torch]"')):
        bo.fit_bnn({"x": x}, {"y": y})
    assert bo.fit_affine({"x": x}, {"y": y}).predict({"x": 0.5}).mean.y.iloc[0] == pytest.approx(2, abs=0.01)
