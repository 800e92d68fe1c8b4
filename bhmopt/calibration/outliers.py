"""The smoother's errors, under the name by which `joint.py` asks for them."""

from types import SimpleNamespace
from typing import Any

from bhmopt.calibration.smoother import left_out_errors


def screen(*arguments: Any, strictness: float) -> Any:
    return SimpleNamespace(errors=left_out_errors(*arguments))
