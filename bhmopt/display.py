"""Results as text and as HTML, from one description."""

from collections.abc import Iterator
from html import escape

import pandas as pd
from tqdm.auto import tqdm

from bhmopt.errors import printable


class Report:
    """Gives `repr` and notebook HTML to a class that describes itself in lines and tables.

    A dataclass that inherits this needs `repr=False`.
    """

    def _report(self) -> list[str | pd.DataFrame]:
        raise NotImplementedError

    def __repr__(self) -> str:
        parts = (
            part if isinstance(part, str) else part.to_string(max_rows=20, float_format=_figure)
            for part in self._report()
        )
        return printable("\n".join(parts))

    def _repr_html_(self) -> str:
        return "".join(
            f"<p>{escape(part)}</p>"
            if isinstance(part, str)
            else part.to_html(max_rows=20, float_format=_figure)
            for part in self._report()
        )


def _figure(value: float) -> str:
    return f"{value:.5g}"


def at_most(rounds: range, name: str) -> Iterator[int]:
    """`rounds` with a progress count, for a loop that may end early. A bar would stay red in a notebook."""
    with tqdm(desc=name, unit=" rounds", disable=None, leave=False, delay=2) as count:
        for number in rounds:
            yield number
            count.update()
