"""How large a Gaussian process may be."""

from bhmopt.errors import LimitError

MAX_ROWS = 4000  # one factorisation takes a second, and 128 MB
MAX_RANK = 240  # 29,000 Pyomo terms, which a solver gets through in a few milliseconds
MAX_TERMS = 3_000_000  # about 1 GB of Pyomo expressions


def check_terms(terms: int) -> None:
    if terms > MAX_TERMS:
        raise LimitError(
            f"This GP's variance would take {terms:,} Pyomo terms, and the limit is {MAX_TERMS:,}. Learn it "
            'with bo.fit_gp, which lowers its rank, or with bo.calibrate and hyperparameters="shared".'
        )


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise LimitError(
            f"A Gaussian process takes at most {MAX_ROWS:,} distinct rows, and these data have {rows:,}. "
            "Thin or average the rows, or use bo.fit_bnn."
        )
