"""Results as text and as HTML, from one description."""

from html import escape

import pandas as pd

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
