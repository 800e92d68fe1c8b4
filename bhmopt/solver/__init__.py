"""Any Pyomo model, solved by Ipopt in process. Importing this registers `bhmopt_ipopt` with Pyomo.

`SolverFactory("bhmopt_ipopt")` is in `plugin`. It rests on `ipopt.problem.CompiledProblem`: a block that is
compiled once and solved from arrays.
"""

from bhmopt.solver.plugin.alias import use_as_ipopt

__all__ = ["use_as_ipopt"]
