"""Register the solver with Pyomo: under its own name, and on request under Ipopt's usual names."""

from contextlib import ExitStack
from typing import Any

from pyomo.common.factory import Factory
from pyomo.contrib.solver.common.factory import SolverFactory
from pyomo.opt import SolverFactory as LegacySolverFactory

from bhmopt.solver.plugin.classic import ClassicIpopt
from bhmopt.solver.plugin.idaes_functions import supply_idaes_functions
from bhmopt.solver.plugin.interface import Ipopt
from bhmopt.solver.plugin.legacy import LegacyIpopt

_DESCRIPTION = "Ipopt in process, with no executable"

SolverFactory.register("bhmopt_ipopt", doc=_DESCRIPTION)(Ipopt, LegacyIpopt)


def use_as_ipopt(*, backend: str = "bundled") -> ExitStack:
    """Make bhmopt's solver answer to the names "ipopt" and "ipopt_v2".

    IDAES's `initialize()`, its Initializers and parmest then need no executable, and its Peng-Robinson and
    SRK packages no compiled library. It takes effect at
    once, for solver objects made afterwards. To undo it, use it in a `with` statement or call
    `close()` on the result. `backend="cyipopt"` runs your own Ipopt build.
    """
    import pyomo.environ  # noqa: F401  (Pyomo must register its own solvers first)

    # IDAES's own Ipopt ends within the bounds, and its models rely on that.
    attributes = {"CONFIG": Ipopt.CONFIG({"backend": backend}), "honor_original_bounds": "yes"}
    undo = ExitStack()
    for factory, name, base in (
        (LegacySolverFactory, "ipopt", ClassicIpopt),
        (LegacySolverFactory, "ipopt_v2", LegacyIpopt),
        (SolverFactory, "ipopt", Ipopt),
    ):
        undo.callback(_register, factory, name, factory.get_class(name), factory.doc(name))
        _register(factory, name, type(base.__name__, (base,), attributes | {"name": name}), _DESCRIPTION)
    supply_idaes_functions(undo)
    return undo


def _register(factory: Any, name: str, solver: Any, description: str) -> None:
    # The newer factory's own `register` would also overwrite the legacy entry.
    Factory.register(factory, name, description)(solver)
