"""Turn options as users write them into options that Ipopt accepts."""

from collections.abc import Mapping
from typing import Any

QUIET = {"print_level": 0, "sb": "yes", "option_file_name": ""}
_AMPL_ONLY = {"halt_on_ampl_error", "outlev", "wantsol"}


def clean_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Strip the OF_ prefix, drop options of the AMPL executable, and give each value its type."""
    return {
        name.removeprefix("OF_"): _typed(value)
        for name, value in options.items()
        if name not in _AMPL_ONLY and value is not None
    }


def _typed(value: Any) -> Any:
    if isinstance(value, bool):
        return "yes" if value else "no"
    try:
        number = float(value)
    except (TypeError, ValueError):
        return str(value)
    return int(number) if number.is_integer() and abs(number) < 2**31 else number
