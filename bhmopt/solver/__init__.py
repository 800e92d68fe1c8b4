"""Any Pyomo model, solved by Ipopt in process. Importing this registers `bhmopt_ipopt` with Pyomo.

Three layers, each built on the next:

- `SolverFactory("bhmopt_ipopt")`, in `interface` and `legacy`: a Pyomo solver.
- `problem.CompiledProblem`: a block compiled once and solved from arrays.
- `expressions.compile_expressions`: any Pyomo expressions as a function of arrays.
"""

from bhmopt.solver.plugin.alias import use_as_ipopt

__all__ = ["use_as_ipopt"]
