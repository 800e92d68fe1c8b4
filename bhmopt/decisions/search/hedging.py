"""A model with recourse, solved by mpi-sppy's progressive hedging over the ranks of an MPI job."""

import io
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.collections import ComponentSet
from pyomo.core.base.componentuid import ComponentUID
from pyomo.core.expr import identify_variables
from pyomo.opt import SolverResults, SolverStatus, TerminationCondition
from pyomo.repn import generate_standard_repn

from bhmopt.checks import whole_number
from bhmopt.compile.threads import stdout_to
from bhmopt.decisions.recourse.risk import RecourseRisk, first_stage_variables, recourse_risks
from bhmopt.decisions.search.mpisppy_internals import iterations_made, set_probability
from bhmopt.decisions.search.program import StochasticProgram
from bhmopt.decisions.source import current_values, finite_range
from bhmopt.errors import ModelError, SolveError
from bhmopt.expressions.algebra import assign, symbol

_SOLVED = ("optimal", "locallyOptimal", "globallyOptimal")


@dataclass(frozen=True, kw_only=True)
class ProgressiveHedging:
    """A solver for `bo.solve` that deals the scenarios out to the ranks of `mpiexec`.

    Every rank runs the same script, and ends with the same solution in its model.

    Args:
        bundles: How many subproblems share the scenarios. By default one for each rank, and at least two.
        rho: The starting penalty on disagreement, with variables and objective scaled to about one.
        tolerance: On the bundles' disagreement, and on the movement of their average, in those scales.
        iterations: The most iterations.
        solver: The name of the Pyomo solver for the subproblems.
    """

    bundles: int | None = None
    rho: float = 1.0
    tolerance: float = 1e-5
    iterations: int = 1000
    solver: str = "bhmopt_ipopt"

    def __post_init__(self) -> None:
        whole_number(1 if self.bundles is None else self.bundles, "bundles", least=1)
        whole_number(self.iterations, "iterations", least=1)
        if not (self.rho > 0 and self.tolerance > 0):
            raise ModelError(f"rho and tolerance must be positive, not {self.rho} and {self.tolerance}.")

    def available(self, exception_flag: bool = True) -> bool:
        # Without mpi4py, mpi-sppy would quietly have every rank solve the whole problem.
        if not (find_spec("mpisppy") and find_spec("mpi4py")):
            raise SolveError(
                'ProgressiveHedging needs an MPI library, and pip install ".[mpi]" in the clone.'
            )
        return True

    def solve(self, model: Any) -> SolverResults:
        """Solve on the scenarios as they stand, and load the result on every rank."""
        self.available()
        program = StochasticProgram(model)
        risks = recourse_risks(program, "ProgressiveHedging")
        _require_separable(program, risks)
        program.initialize()
        # mpi-sppy prints its progress whatever the options say.
        with stdout_to(io.StringIO()):
            outcome = self._hedge(program, risks)
        results = SolverResults()
        results.solver.termination_condition = outcome
        optimal = outcome == TerminationCondition.optimal
        results.solver.status = SolverStatus.ok if optimal else SolverStatus.warning
        return results

    def _hedge(self, program: StochasticProgram, risks: list[RecourseRisk]) -> TerminationCondition:
        from mpisppy import COMM_WORLD
        from mpisppy.convergers.primal_dual_converger import PrimalDualConverger
        from mpisppy.extensions.norm_rho_updater import NormRhoUpdater
        from mpisppy.opt.ph import PH

        count, most = self.bundles or max(2, COMM_WORLD.size), min(risk.scenarios for risk in risks)
        if not COMM_WORLD.size <= count <= most:
            raise ModelError(
                f"There must be no more ranks ({COMM_WORLD.size}) than bundles ({count}), and no more "
                f"bundles than scenarios ({most}). Use fewer, or give recourse more scenarios=."
            )
        bundles = _Bundles(program, risks, count)
        options = {
            "solver_name": self.solver,
            "PHIterLimit": self.iterations,
            "defaultPHrho": self.rho,
            # Agreement alone, which is all that this threshold tests, can come long before the optimum.
            "convthresh": -1,
            "primal_dual_converger_options": {"tol": self.tolerance},
            "norm_rho_options": {
                "convergence_tolerance": self.tolerance / 10,
                "primal_dual_difference_factor": 10,
                "rho_converged_decrease_multiplier": 1,
                "rho_update_stop_iterations": self.iterations // 2,
            },
            "verbose": False,
            "display_progress": False,
        }
        names = [f"bundle{position}" for position in range(count)]
        endings: dict[int, TerminationCondition] = {}

        class Recording(NormRhoUpdater):
            """mpi-sppy takes any point that a solver stops at for the subproblem's solution."""

            def post_solve(self, subproblem: Any, results: Any) -> Any:
                endings[id(subproblem)] = results.solver.termination_condition
                return results

        hedging = PH(options, names, bundles.create, extensions=Recording, ph_converger=PrimalDualConverger)
        try:
            hedging.ph_main(finalize=False)
        except RuntimeError as error:
            if "Infeasibility detected" not in str(error):
                raise
            return next((e for e in endings.values() if e not in _SOLVED), TerminationCondition.infeasible)
        # The average can break a nonlinear first-stage constraint, which one bundle's own solution cannot.
        first = hedging.local_scenarios.get(names[0])
        assign(bundles.variables, COMM_WORLD.bcast(None if first is None else bundles.values(first)))
        program.initialize()
        # Agreement means nothing unless the last round's subproblems were solved.
        for ending in itertools.chain(*COMM_WORLD.allgather([*endings.values()])):
            if ending not in _SOLVED:
                return ending
        converged = iterations_made(hedging) < self.iterations
        return TerminationCondition.optimal if converged else TerminationCondition.maxIterations


class _Bundles:
    """Copies of the model, each with the whole first stage and every `count`-th scenario."""

    def __init__(self, program: StochasticProgram, risks: Sequence[RecourseRisk], count: int) -> None:
        self.model, self.risks, self.count = program.model, risks, count
        self.variables = list(self.model.component_data_objects(pyo.Var))
        shared = [(variable, np.ptp(finite_range(variable))) for variable in first_stage_variables(risks)]
        shared += [(risk.block.threshold, 10.0) for risk in risks if risk.measure.level]
        if not shared:
            raise ModelError(
                "No first-stage variable reaches the second stage, so there is nothing to hedge."
            )
        #: The variables that the bundles must agree on, each with its span.
        self.shared = [(ComponentUID(variable, context=self.model), span) for variable, span in shared]
        values = {risk: risk.value() for risk in program.risks}
        centre = program.objective_value(values)
        sizes = [abs(program.objective_value(values | {r: values[r] + r.scale}) - centre) for r in risks]
        # Over a variable's whole range, the objective's curvature is then typically near one.
        self.size = 100 * (float(np.nan_to_num(sum(sizes))) or 1.0)

    def create(self, name: str) -> Any:
        from mpisppy.utils.sputils import attach_root_node

        position, bundle = int(name.removeprefix("bundle")), self.model.clone()
        program = StochasticProgram(bundle)
        risks = recourse_risks(program, "ProgressiveHedging")
        probability = float(risks[0].recourse.probabilities[position :: self.count].sum())
        for risk in risks:
            risk.keep_only(range(position, risk.scenarios, self.count), probability)
        objective: Any = program.objective
        objective.set_value(objective.expr / self.size)
        bundle.hedged = hedged = pyo.Block()
        shared = [uid.find_component_on(bundle) / span for uid, span in self.shared]
        starts = np.nan_to_num(current_values(shared)).tolist()
        hedged.scaled = pyo.Var(range(len(shared)), initialize=dict(enumerate(starts)))
        ties = {i: hedged.scaled[i] == value for i, value in enumerate(shared)}
        hedged.ties = pyo.Constraint(list(ties), rule=ties)
        attach_root_node(bundle, 0, [hedged.scaled])
        set_probability(bundle, probability)
        return bundle

    def values(self, bundle: Any) -> list[float | None]:
        """A copy lists its variables in the same order, with mpi-sppy's own at the end."""
        return [variable.value for variable in bundle.component_data_objects(pyo.Var)][: len(self.variables)]


def _require_separable(program: StochasticProgram, risks: Sequence[RecourseRisk]) -> None:
    """The objective must be a sum over the scenarios, and no constraint may span them."""
    if program.objective is None:
        raise ModelError("ProgressiveHedging needs a model with an objective.")
    marked = ComponentSet(symbol() for _ in risks)
    others = {risk: risk.value() for risk in program.risks if risk not in risks}
    with program.substituted(others | dict(zip(risks, marked, strict=True))):
        held = [(row, identify_variables(row.body)) for row in program.own_constraints()]
        form = generate_standard_repn(program.objective.expr, quadratic=False)
        held.append((program.objective, form.nonlinear_vars))
        spanning = [row for row, variables in held if any(variable in marked for variable in variables)]
    if spanning:
        raise ModelError(
            f"'{spanning[0].name}' ties the scenarios together. Progressive hedging takes the expectation or "
            "CVaR of a recourse cost only as a term of the objective, with a constant weight. Use the "
            "default solver for this model."
        )
