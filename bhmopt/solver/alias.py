"""Let the solver answer to Ipopt's usual names."""

from collections.abc import Iterator
from contextlib import contextmanager

from pyomo.opt import SolverFactory

from bhmopt.solver.interface import LegacyIpopt


@contextmanager
def use_as_ipopt() -> Iterator[None]:
    """Make `SolverFactory("ipopt")` and `"ipopt_v2"` give bhmopt's solver, inside a `with` block."""
    import pyomo.environ  # noqa: F401  (registers the solvers that are replaced)

    before = {
        name: (SolverFactory.get_class(name), SolverFactory.doc(name)) for name in ("ipopt", "ipopt_v2")
    }
    try:
        for name in before:
            SolverFactory.register(name, "Ipopt in process")(LegacyIpopt)
        yield
    finally:
        for name, (solver, doc) in before.items():
            SolverFactory.register(name, doc)(solver)
