"""Local solves of one program from several points, here or on an executor."""

import threading
from collections.abc import Mapping, Sequence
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
from bhmopt.solver.attempts import AttemptLog, SolveAttempt
from bhmopt.solver.plugin.any_solver import run_solver
from bhmopt.solver.plugin.interface import Ipopt

# Pyomo's expression walkers, temporary files and stale flags are shared by a process's threads.
_ONE_AT_A_TIME = threading.Lock()
#: The box's half-width as a share of each range, enough steps to cross that twice, and its retries.
_FIRST_BOX, _MOST_STEPS, _MOST_FAILURES = 0.06, 35, 3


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


@dataclass(frozen=True)
class LocalSolver:
    program: StochasticProgram
    solver: Any
    #: Seconds of the time limit that are kept for refinement, once some start has succeeded.
    reserve: float = 0.0
    log: AttemptLog = field(default_factory=AttemptLog)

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
            if found and seconds_left() < (self.reserve if any(s.optimal for s in found) else 0):
                break
            found.append(self._from_start(name, start, slopes))
        return found

    def again(self, solutions: Sequence[LocalSolution], name: str) -> list[LocalSolution]:
        found = self.from_starts({f"{name}, point {i}": s.state for i, s in enumerate(solutions, 1)}, None)
        return [replace(new, starts=old.starts) for new, old in zip(found, solutions, strict=False)]

    def in_steps(self, start: State, spans: np.ndarray) -> LocalSolution:
        """Solve within a box that follows the decisions, so that none can leap to where a limit is flat."""
        program, width, failures = self.program, _FIRST_BOX, 0
        try:
            for step in range(1, _MOST_STEPS):
                if step > 1 and seconds_left() < 0:
                    break
                start.restore()
                centre = program.decision()
                program.confine(centre, width * spans)
                (found,) = self.from_starts({f"small steps, step {step}": start}, None)
                inside = (np.abs(found.decision - centre) <= 0.999 * width * spans).all()
                failures += not found.optimal
                if (found.optimal and inside) or failures == _MOST_FAILURES:
                    return found
                start, width = (found.state, width) if found.optimal else (start, width / 4)
            return replace(found, optimal=False, status="no optimum in small steps")
        finally:
            program.release()

    @cached_property
    def _twins(self) -> list["LocalSolver"]:
        """Our solver keeps one translation of a model, so each other form of a probability gets a copy."""
        is_ours = isinstance(self.solver, Ipopt)
        return [replace(self, solver=copy(self.solver)) if is_ours else self for _ in range(2)]

    def _from_start(self, name: str, start: State, slopes: ProbabilitySlopes) -> LocalSolution:
        exact, straight = self._twins

        def with_ramps(state: State) -> LocalSolution:
            found = self._solve(state, slopes.stand_ins)
            return found if slopes.are_exact() else exact._solve(found.state, {})

        def led_back(_: Any) -> LocalSolution | None:
            # A start that fails may have leapt the limit of a flat probability.
            rough = straight._solve(start, slopes.lines) if slopes.pushes else None
            return with_ramps(rough.state) if rough and rough.optimal else rough

        first = SolveAttempt(name, lambda _: with_ramps(start))
        second = SolveAttempt(f"{name}, led back to the limit", led_back, overrides=lambda _: False)
        return self.log.run([first, second])

    def _solve(self, start: State, bodies: Mapping[Any, Any]) -> LocalSolution:
        program = self.program
        start.restore()
        program.initialize()
        with program.substituted(bodies):
            end = run_solver(self.solver, program.model)
        return LocalSolution(end.optimal, end.status, end.iterations, program.state(), program.decision())


def _solve_copy(parcel: bytes, name: str, values: list[float | None]) -> tuple[LocalSolution, AttemptLog]:
    with _ONE_AT_A_TIME:
        model, solver = cloudpickle.loads(parcel)
        local = LocalSolver(StochasticProgram(model), solver)
        (found,) = local.from_starts({name: replace(local.program.state(), values=values)}, None)
    return replace(found, state=State([], found.state.values, [])), local.log
