"""The units of time that a system can name."""

from typing import Any

from bhmopt.errors import ModelError, listing

#: Months and years are missing because their length varies.
SECONDS = {"ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0, "week": 604800.0}
_SPELLINGS = {
    "ms": "ms msec millisecond milliseconds",
    "s": "s sec secs second seconds",
    "min": "min mins minute minutes",
    "h": "h hr hrs hour hours",
    "d": "d day days",
    "week": "wk week weeks",
}


def unit_symbol(name: Any) -> str:
    """The key of `SECONDS` that `name` spells."""
    for symbol, spellings in _SPELLINGS.items():
        if isinstance(name, str) and name.strip().lower() in spellings.split():
            return symbol
    raise ModelError(f"time_unit must be one of {listing(SECONDS)}, or that word in full, not {name!r}.")
