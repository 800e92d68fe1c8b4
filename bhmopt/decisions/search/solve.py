"""Solve a model with uncertain blocks: from several starts, and true to the whole posterior."""

from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.checks import whole_number
from bhmopt.deadline import seconds_left, time_limited
from bhmopt.decisions.block import assessment_table
from bhmopt.decisions.integration.selection import Assessment
from bhmopt.decisions.recourse.quantities import QuantityRisk
from bhmopt.decisions.risk import CompactRisk, Risk
from bhmopt.decisions.search.integrity import require_intact
from bhmopt.decisions.search.multistart import LocalSolution, LocalSolver, any_optimal, distinct
from bhmopt.decisions.search.nested import NestedSolver, suits_nesting
from bhmopt.decisions.search.program import State, StochasticProgram
from bhmopt.decisions.search.solution import Solution
from bhmopt.decisions.search.verification import require_followed, require_limits_hold, solver_value
from bhmopt.decisions.source import current_point
from bhmopt.errors import ModelError, SolveError
from bhmopt.expressions.algebra import assign
from bhmopt.numerics.quadrature import spread_points, stretched_points
from bhmopt.solver.attempts import AttemptLog
from bhmopt.solver.ipopt.scaling import scale_factors
from bhmopt.solver.plugin.any_solver import available_solver
from bhmopt.solver.plugin.interface import Ipopt

#: Refinement settles in one to three rounds, so one that takes more than this will not.
_ROUNDS = 8
#: In this many of the first rounds, a failure may still be the scenarios' fault.
_RESCUES = 3
#: The first scenarios are within 1%, which can swap neighbours in the ranking but no more.
_REFINED_OPTIMA = 3
#: By default the search ends early if this many starts all reach one optimum.
_AGREEING_STARTS = 8


@dataclass(frozen=True)
class _Optimum:
    attempt: LocalSolution
    assessments: dict[Risk, Assessment]
    objective: float
    settled: bool


def solve(
    model: Any,
    *,
    solver: Any = None,
    starts: int | None = None,
    seed: int = 0,
    executor: Executor | None = None,
    time_limit: float | None = None,
) -> Solution:
    """Find the best decision, load it into `model`, and say how far it can be trusted.

    The scenarios are refined until every risk measure agrees with the whole posterior to 0.1%, and a
    probability to 1% of its risk.

    Args:
        model: A Pyomo model, with any number of uncertain blocks.
        solver: Any Pyomo solver, or its name. The default is `bhmopt_ipopt`.
        starts: The number of starting points. The first is the model's own; the others vary only the
            variables that feed uncertain blocks. The default is 4, plus 4 for each of those, up to 20;
            it stops at 8 if they all agree. With a large `bo.EquationModel` it is the best 3 of about 60.
        seed: Shifts the starting points.
        executor: Any `concurrent.futures.Executor`, to run the starts on. The result is the same.
        time_limit: In seconds. No further start begins after half of it, and no refinement after all of it.

    Raises:
        SolveError: If no start gives a solution. The model's variables then keep their values.
    """
    if starts is not None:
        whole_number(starts, "starts", least=1)
    with time_limited(time_limit, "bo.solve ran out of time_limit."):
        program = StochasticProgram(model)
        limits = require_intact(program)
        before = program.state()
        try:
            optima, attempts, log = _search(program, solver, starts, seed, executor)
            optima[0].attempt.state.restore()
            _require_accuracy(program, optima[0])
            require_limits_hold(program, limits, optima[0].assessments)
        except BaseException:
            program.recover(before)
            raise
    best, names = optima[0], [variable.name for variable in program.decisions]
    rows = [(*optimum.attempt.decision, optimum.objective, optimum.attempt.starts) for optimum in optima]
    return Solution(
        objective=best.objective,
        monte_carlo_error=program.monte_carlo_error(best.assessments),
        decision=pd.Series(best.attempt.decision, index=names, dtype=float),
        risks=assessment_table(best.assessments),
        local_optima=pd.DataFrame(rows, columns=[*names, "objective", "starts"]),
        outside_data=program.outside_data(),
        starts=len(attempts),
        failed_starts=sum(not attempt.optimal for attempt in attempts),
        attempts=log,
    )


def _search(
    program: StochasticProgram, solver: Any, starts: int | None, seed: int, executor: Executor | None
) -> tuple[list[_Optimum], list[LocalSolution], AttemptLog]:
    """The refined optima, best first; where each start ended; and the log of every local solve."""
    before, ranges, reserve = program.state(), program.ranges(), seconds_left() / 2
    points = _starting_points(program, ranges, starts, seed)
    solver = _default_solver(program, points, ranges) if solver is None else available_solver(solver)
    local = (NestedSolver if suits_nesting(program, solver) else LocalSolver)(program, solver, reserve)
    points = points if starts else local.screened(points, ranges)
    first = starts or _AGREEING_STARTS
    states = [(f"start {i}", program.state_at(point)) for i, point in enumerate(points, 1)]
    attempts = local.from_starts(dict(states[:first]), executor)
    agree = [attempt.starts for attempt in distinct(attempts, np.ptp(ranges, axis=0))] == [first]
    if states[first:] and seconds_left() >= reserve and not agree:
        attempts += local.from_starts(dict(states[first:]), executor)
    return _refined(local, attempts, before, ranges), attempts, local.log


def _starting_points(
    program: StochasticProgram, ranges: np.ndarray, starts: int | None, seed: int
) -> list[np.ndarray]:
    (low, high), size = ranges, len(program.decisions)
    count = (starts or min(4 + 4 * size, 20)) if size else 1
    cube = spread_points(count - 1, size, shift=np.random.default_rng(seed).random(size))
    return [current_point(program.decisions, low, high), *(low + cube * (high - low))]


def _default_solver(program: StochasticProgram, points: list[np.ndarray], ranges: np.ndarray) -> Any:
    """Ipopt scales a large objective down, but its barrier and tolerance would swamp a small one."""
    state, sizes = program.state(), []
    for point in points[:5]:
        assign(program.decisions, point)
        sizes.append(abs(program.objective_value({risk: risk.value() for risk in program.in_objective})))
    state.restore()
    typical = np.median([size for size in sizes if 0 < size < np.inf] or [np.inf])
    factor = min(float(scale_factors(typical / 10)), 1e8)
    # Rounding in a large GP keeps Ipopt from its usual 1e-8. Only a tiny objective needs that,
    # or thousands of scenarios, whose slacks each keep a distance from their bounds.
    scenarios = max((risk.scenarios for risk in program.risks), default=1)
    tolerance = 1e-6 if factor < 1e8 and scenarios <= 500 else 1e-8
    options = {"obj_scaling_factor": factor, "tol": tolerance}
    if any(isinstance(risk, CompactRisk) and risk.selection.is_joint for risk in program.risks):
        # Limits along a path are nearly parallel. With its usual 1e-6, MUMPS then misjudges the curvature.
        options["mumps_pivtol"] = 1e-3
    solver = Ipopt(solver_options=options)
    if (seconds := seconds_left()) < np.inf:
        solver.config.time_limit = max(seconds, 1e-3)
    solver.typical_sizes.update(zip(program.decisions, np.abs(ranges).max(axis=0).tolist(), strict=True))
    return solver


def _refined(
    local: LocalSolver, attempts: list[LocalSolution], before: State, ranges: np.ndarray
) -> list[_Optimum]:
    """Match the scenarios at the best few optima and solve again, until those agree with the posterior."""
    program, spans = local.program, np.ptp(ranges, axis=0)
    others: list[_Optimum] = []
    known: list[State] = []
    has_strayed = False
    for remaining in reversed(range(_ROUNDS)):
        is_late = seconds_left() < 0
        if not any_optimal(attempts):
            attempts = _rescued(local, attempts, before, known, ranges)
        if not any_optimal(attempts):
            if not (remaining >= _ROUNDS - _RESCUES and _rematched_where_stuck(program, attempts)):
                break
            attempts = local.again(attempts[:_AGREEING_STARTS], "restart on new scenarios")
            continue
        optima = [_assessed(program, attempt) for attempt in distinct(attempts, spans)]
        optima.sort(key=lambda optimum: program.sense * optimum.objective)
        leaders, others = optima[:_REFINED_OPTIMA], others + optima[_REFINED_OPTIMA:]
        leaders[0].attempt.state.restore()
        # A measure that is exact at one point alone is made so at the best optimum.
        judged = leaders[:1] if any(risk.is_local for risk in program.risks) else leaders
        is_final = is_late or not remaining or all(optimum.settled for optimum in judged)
        try:
            # Only equations with several roots can lead a solver astray on the way.
            if is_final or any(block.source.is_dear for block in program.blocks):
                require_followed(leaders[0].assessments)
        except ModelError:
            if has_strayed or is_late or not (remaining and program.decisions):
                raise
            # A long step can take a scenario's equations to another root, such as a recycle's runaway.
            attempts, has_strayed = _in_small_steps(local, leaders, spans), True
            if not any_optimal(attempts):
                raise
            continue
        if is_final:
            apart = [o for o in others if all(o.attempt.differs_from(one.attempt, spans) for one in leaders)]
            return leaders + apart
        known = [leaders[0].attempt.state]
        loose = [r for r in program.risks if not all(one.assessments[r].settled for one in leaders)]
        for optimum in reversed(leaders):
            optimum.attempt.state.restore()
            for risk in loose or program.risks:
                risk.match_here()
        for risk in loose or program.risks:
            risk.rebuild()
        if has_strayed:
            attempts = _in_small_steps(local, leaders, spans)
        else:
            attempts = local.again([one.attempt for one in leaders], f"refinement {_ROUNDS - remaining}")
    raise _failure(program, attempts)


def _rescued(
    local: LocalSolver, failures: list[LocalSolution], before: State, known: list[State], ranges: np.ndarray
) -> list[LocalSolution]:
    """Further tries once every start has failed. The earlier optima are `known`."""
    program = local.program
    if seconds_left() < 0:
        raise SolveError("No start gave a solution within time_limit. Raise it, or start nearer the optimum.")
    if not program.risks:
        return failures
    # A solver can stall where the blocks' variables have drifted from their inputs. These are reset.
    attempts = local.again(failures[:_REFINED_OPTIMA], "restart") + failures[_REFINED_OPTIMA:]
    if any_optimal(attempts) or not program.decisions:
        return attempts
    before.restore()
    spans = np.ptp(ranges, axis=0)
    starts = [*map(program.state_at, ranges[0] + spans * stretched_points(32, len(spans))), *known]
    careful = local.in_steps(_nearest_to_feasible(program, starts), spans)
    return [careful] if careful.optimal else attempts


def _in_small_steps(local: LocalSolver, optima: list[_Optimum], spans: np.ndarray) -> list[LocalSolution]:
    return [replace(local.in_steps(one.attempt.state, spans), starts=one.attempt.starts) for one in optima]


def _nearest_to_feasible(program: StochasticProgram, states: list[State]) -> State:
    return min(reversed(states), key=lambda state: program.merit(state)[0])


def _rematched_where_stuck(program: StochasticProgram, attempts: list[LocalSolution]) -> bool:
    """At the most nearly feasible point, rebuild the measures that are off. Returns whether any was."""
    _nearest_to_feasible(program, [attempt.state for attempt in attempts]).restore()
    off = []
    # Where the model has no value, the failure's own message says more.
    with suppress(ModelError):
        compact = [risk for risk in program.risks if isinstance(risk, CompactRisk)]
        off = [risk for risk in compact if risk.assess().error > risk.measure.tolerance]
    for risk in off:
        risk.match_here()
        risk.rebuild()
    return bool(off)


def _assessed(program: StochasticProgram, attempt: LocalSolution) -> _Optimum:
    attempt.state.restore()
    quantities = [risk for risk in program.risks if isinstance(risk, QuantityRisk)]
    seen = [solver_value(risk) for risk in quantities]
    assessments = {risk: risk.assess() for risk in program.risks}
    for risk, value in zip(quantities, seen, strict=True):
        risk.require_best_response(value, assessments[risk])
    # Assessing a second stage also makes the best of those scenarios that the solver had no reason to.
    attempt = replace(attempt, state=program.state())
    objective = program.objective_value({risk: found.whole_posterior for risk, found in assessments.items()})
    in_model = program.objective_value({risk: found.in_model for risk, found in assessments.items()})
    # A difference of measures can be far smaller than either; below a millionth of them it is noise.
    sizes = [abs(found.whole_posterior) for found in assessments.values()]
    agrees = abs(objective - in_model) <= 1e-3 * abs(objective) + 1e-6 * min(sizes, default=0)
    return _Optimum(attempt, assessments, objective, agrees and all(f.settled for f in assessments.values()))


def _require_accuracy(program: StochasticProgram, best: _Optimum) -> None:
    """Refinement can run out of rounds. That is an error only if it could change the decision."""
    inaccurate = [pair for pair in best.assessments.items() if pair[1].error > pair[0].measure.tolerance]
    if not inaccurate:
        return
    risk, worst = max(inaccurate, key=lambda pair: pair[1].error)
    if worst.obstacle:
        raise SolveError(worst.obstacle)
    violations = program.violations({risk: found.whole_posterior for risk, found in best.assessments.items()})
    if worst.error > 10 * risk.measure.tolerance or any(amount > 1e-3 for amount, _ in violations):
        raise SolveError(
            f"'{risk.expression.name}' is still {worst.error:.2%} from its value on the whole "
            "posterior after refinement. It may have run out of time_limit. Or its function may have jumps "
            "or kinks in several outputs at once or, in the extensive form, an absolute value that the "
            "solver does not push down."
        )


def _failure(program: StochasticProgram, attempts: list[LocalSolution]) -> SolveError:
    nearest = []
    for attempt in attempts:
        attempt.state.restore()
        violations = program.violations({risk: risk.value() for risk in program.risks})
        if violations:
            nearest.append((violations, attempt.decision.tolist()))
    reasons = ", ".join(dict.fromkeys(attempt.status for attempt in attempts))
    message = f"No start gave a solution ({reasons})."
    obstacle = " ".join(dict.fromkeys(filter(None, (risk.obstacle() for risk in program.risks))))
    if len(nearest) < len(attempts):
        advice = "Check that the objective is bounded, and the model defined, within the bounds."
        return SolveError(f"{message} {obstacle or program.misfixed() or advice}")
    message = f"{message} {obstacle}".strip()
    violations, decision = min(nearest, key=lambda entry: entry[0][0][0])
    at = ", ".join(f"{v.name} = {value:.6g}" for v, value in zip(program.decisions, decision, strict=True))
    return SolveError(
        f"{message} The constraints appear infeasible. At the nearest point{f' ({at})' if at else ''}, "
        f"{'; '.join(text for _, text in violations[:3])}. Relax the limit or its level, widen the "
        "bounds, or add data there."
    )
