"""Register the solver with Pyomo: under its own name, and on request under Ipopt's usual names."""

from contextlib import ExitStack
from typing import Any

from pyomo.common.factory import Factory
from pyomo.contrib.solver.common.factory import SolverFactory
from pyomo.opt import SolverFactory as LegacySolverFactory

from bhmopt.solver.plugin.interface import Ipopt, IpoptConfig
from bhmopt.solver.plugin.legacy import LegacyIpopt

_DESCRIPTION = "Ipopt in process, with no executable"

SolverFactory.register("bhmopt_ipopt", doc=_DESCRIPTION)(Ipopt, LegacyIpopt)


class _ClassicIpopt(LegacyIpopt):
    def _scales_by_default(self, config: IpoptConfig) -> bool:
        # The executable reads scaling_factor only under nlp_scaling_method=user-scaling.
        return False


def use_as_ipopt(*, backend: str = "bundled") -> ExitStack:
    """Make bhmopt's solver answer to the names "ipopt" and "ipopt_v2".

    IDAES's `initialize()`, its Initializers and parmest then need no executable. It takes effect at
    once, for solver objects made afterwards. To undo it, use it in a `with` statement or call
    `close()` on the result. `backend="cyipopt"` runs your own Ipopt build.
    """
    import pyomo.environ  # noqa: F401  (Pyomo must register its own solvers first)

    config = Ipopt.CONFIG({"backend": backend})
    undo = ExitStack()
    for factory, name, base in (
        (LegacySolverFactory, "ipopt", _ClassicIpopt),
        (LegacySolverFactory, "ipopt_v2", LegacyIpopt),
        (SolverFactory, "ipopt", Ipopt),
    ):
        undo.callback(_register, factory, name, factory.get_class(name), factory.doc(name))
        _register(factory, name, type(base.__name__, (base,), {"CONFIG": config, "name": name}), _DESCRIPTION)
    return undo


def _register(factory: Any, name: str, solver: Any, description: str) -> None:
    # The newer factory's own `register` would also overwrite the legacy entry.
    Factory.register(factory, name, description)(solver)
