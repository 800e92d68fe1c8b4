"""The units of time that a system can name."""

import re
from typing import Any

from bhmopt.errors import ModelError, listing

#: Months and years are missing because their length varies.
SECONDS = {"ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0, "week": 604800.0}
SPELLINGS = {
    "ms": "ms|msec|milliseconds?",
    "s": "s|secs?|seconds?",
    "min": "mins?|minutes?",
    "h": "h|hrs?|hours?",
    "d": "d|days?",
    "week": "wk|weeks?",
}


def unit_symbol(name: Any) -> str:
    """The key of `SECONDS` that `name` spells."""
    for symbol, spellings in SPELLINGS.items():
        if isinstance(name, str) and re.fullmatch(spellings, name.strip().lower()):
            return symbol
    raise ModelError(f"time_unit must be one of {listing(SECONDS)}, or that word in full, not {name!r}.")
