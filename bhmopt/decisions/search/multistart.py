"""Local solves of one program from several points, here or on an executor."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import cloudpickle
import numpy as np
from tqdm.auto import tqdm

from bhmopt.deadline import seconds_left
from bhmopt.decisions.search.program import State, StochasticProgram
from bhmopt.decisions.search.slopes import ProbabilitySlopes
from bhmopt.solver.attempts import AttemptLog, SolveAttempt, optimal_only
from bhmopt.solver.plugin.any_solver import run_solver
from bhmopt.solver.plugin.interface import Ipopt

# Pyomo's expression walkers, temporary files and stale flags are shared by a process's threads.
_ONE_AT_A_TIME = threading.Lock()
#: A moving box's first and widest half-width, as shares of each range.
_FIRST_BOX, _WIDEST_BOX = 0.06, 0.25
#: Its walk ends after this many failures, or after enough steps to cross the ranges twice.
_MOST_FAILURES, _MOST_STEPS = 3, math.ceil(2 / _FIRST_BOX)
#: Two optima are the same if no decision differs by this share of its range or, if smaller, of its size.
_SAME = 5e-3


@dataclass(frozen=True)
class LocalSolution:
    """Where one local solve ended."""

    optimal: bool
    status: str
    iterations: int
    state: State
    decision: np.ndarray
    #: How many starts ended here.
    starts: int = 1

    def differs_from(self, other: "LocalSolution", spans: np.ndarray) -> bool:
        sizes = np.clip(np.maximum(np.abs(self.decision), np.abs(other.decision)), 1e-3 * spans, spans)
        return bool((np.abs(self.decision - other.decision) > _SAME * sizes).any())


def distinct(solutions: Sequence[LocalSolution], spans: np.ndarray) -> list[LocalSolution]:
    """The optima, each with the starts of its twins."""
    kept: list[LocalSolution] = []
    for solution in (solution for solution in solutions if solution.optimal):
        twin = next((i for i, other in enumerate(kept) if not solution.differs_from(other, spans)), None)
        if twin is None:
            kept.append(solution)
        else:
            kept[twin] = replace(kept[twin], starts=kept[twin].starts + solution.starts)
    return kept


def any_optimal(solutions: Sequence[LocalSolution]) -> bool:
    return any(solution.optimal for solution in solutions)


@dataclass(frozen=True)
class LocalSolver:
    program: StochasticProgram
    solver: Any
    #: Seconds of the time limit that are kept for refinement, once some start has succeeded.
    reserve: float = 0.0
    log: AttemptLog = field(default_factory=AttemptLog)

    def screened(self, points: list[np.ndarray], ranges: np.ndarray) -> list[np.ndarray]:
        """The points to start from, unless the user says how many."""
        return points

    def from_starts(self, starts: Mapping[str, State], executor: Executor | None) -> list[LocalSolution]:
        """One solution for each start. The keys name them in the log."""
        if executor is not None:
            # cloudpickle also carries the rules, often lambdas, that the user's own components keep.
            work = partial(_solve_copy, cloudpickle.dumps((self.program.model, self.solver)))
            results = list(executor.map(work, starts, [start.values for start in starts.values()]))
            self.log.extend(record for _, log in results for record in log)
            state = self.program.state()
            return [replace(found, state=replace(state, values=found.state.values)) for found, _ in results]
        next(iter(starts.values())).restore()
        slopes = ProbabilitySlopes(self.program)
        named = tqdm(starts.items(), desc="Starts", disable=None, leave=False, delay=2)
        found: list[LocalSolution] = []
        for name, start in named:
            if found and seconds_left() < (self.reserve if any_optimal(found) else 0):
                break
            found.append(self._from_start(name, start, slopes))
        return found

    def again(self, solutions: Sequence[LocalSolution], name: str) -> list[LocalSolution]:
        found = self.from_starts({f"{name}, point {i}": s.state for i, s in enumerate(solutions, 1)}, None)
        return [replace(new, starts=old.starts) for new, old in zip(found, solutions, strict=False)]

    def in_steps(self, start: State, spans: np.ndarray) -> LocalSolution:
        """For a start from which a free solve fails, or strays."""

        def solve(state: State, step: int) -> LocalSolution:
            return self.from_starts({f"small steps, step {step}": state}, None)[0]

        return self._walk(start, spans, solve, is_rescue=True)

    def _walk(self, start: State, spans: np.ndarray, solve: Callable, *, is_rescue: bool) -> LocalSolution:
        """Move a box to each solution, until one lies inside it. No decision can leap to a flat limit.

        A rescue keeps the box small, takes a failed step again in a smaller one, and stops at the time limit.
        Any other walk goes on from the failure, which is as near to feasible as the solver could get.
        """
        width = _FIRST_BOX
        failures = iterations = 0
        try:
            for step in range(1, _MOST_STEPS + 1):
                start.restore()
                centre = self.program.decision()
                self.program.confine(centre, width * spans)
                end = solve(start, step)
                iterations += end.iterations
                failures += not end.optimal
                is_inside = (np.abs(end.decision - centre) <= 0.999 * width * spans).all()
                if (end.optimal and is_inside) or failures == _MOST_FAILURES:
                    return replace(end, iterations=iterations)
                if not is_rescue:
                    width = min(2 * width, _WIDEST_BOX) if end.optimal else _FIRST_BOX
                elif seconds_left() < 0:
                    break
                elif not end.optimal:
                    width /= 4
                    continue
                start = end.state
            return replace(end, optimal=False, status="no optimum in small steps", iterations=iterations)
        finally:
            self.program.release()

    @cached_property
    def _twins(self) -> list["LocalSolver"]:
        """Our solver keeps one translation of a model, so each other form of a probability gets a copy."""
        is_ours = isinstance(self.solver, Ipopt)
        return [replace(self, solver=copy(self.solver)) if is_ours else self for _ in range(2)]

    def _from_start(self, name: str, start: State, slopes: ProbabilitySlopes) -> LocalSolution:
        def led_back(_: Any) -> LocalSolution | None:
            # A start that fails may have leapt the limit of a flat probability.
            rough = self._twins[1]._solve(start, slopes.lines) if slopes.pushes else None
            return self._with_ramps(rough.state, slopes) if rough and rough.optimal else rough

        first = SolveAttempt(name, lambda _: self._with_ramps(start, slopes))
        return self.log.run([first, optimal_only(f"{name}, led back to the limit", led_back)])

    def _with_ramps(self, start: State, slopes: ProbabilitySlopes) -> LocalSolution:
        ramped = self._solve(start, slopes.stand_ins)
        return ramped if slopes.are_exact() else self._twins[0]._solve(ramped.state, {})

    def _solve(self, start: State, bodies: Mapping[Any, Any]) -> LocalSolution:
        program = self.program
        for run in self._runs():
            start.restore()
            program.initialize()
            with program.substituted(bodies):
                if end := run():
                    break
        return LocalSolution(end.optimal, end.status, end.iterations, program.state(), program.decision())

    def _runs(self) -> list[Callable[[], Any]]:
        """Ways to call the solver. Any but the last may return None, and leave it to the next."""
        return [partial(run_solver, self.solver, self.program.model)]


def _solve_copy(parcel: bytes, name: str, values: list[float | None]) -> tuple[LocalSolution, AttemptLog]:
    with _ONE_AT_A_TIME:
        model, solver = cloudpickle.loads(parcel)
        local = LocalSolver(StochasticProgram(model), solver)
        (found,) = local.from_starts({name: replace(local.program.state(), values=values)}, None)
    return replace(found, state=State([], found.state.values, [])), local.log
