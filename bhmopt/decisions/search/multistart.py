"""Local solves of one program from several points, here or on an executor."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import numpy as np
from tqdm.auto import tqdm

from bhmopt.decisions.search.program import State, StochasticProgram
from bhmopt.decisions.search.slopes import ProbabilitySlopes
from bhmopt.solver.plugin.any_solver import SolverStatus, run_solver


@dataclass(frozen=True)
class Start:
    state: State
    #: Values of the decisions to use in place of the state's.
    decision: np.ndarray | None = None

    def load(self, program: StochasticProgram) -> None:
        self.state.restore()
        if self.decision is not None:
            program.move_to(self.decision)


@dataclass(frozen=True)
class Attempt:
    """Where one local solve ended."""

    outcome: SolverStatus
    state: State
    decision: np.ndarray
    #: How many starts ended here.
    starts: int = 1


def solve_starts(
    program: StochasticProgram, solver: Any, points: Sequence[np.ndarray], executor: Executor | None
) -> list[Attempt]:
    """One attempt for each of `points`, each from the model's present state otherwise."""
    state = program.state()
    if executor is None:
        return solve_each(program, solver, [Start(state, point) for point in points])
    # cloudpickle also carries the rules, often lambdas, that the user's own components keep.
    parcel = cloudpickle.dumps((program.model, solver))
    futures = [executor.submit(_solve_copy, parcel, point) for point in points]
    return [
        Attempt(outcome, replace(state, values=values), decision)
        for outcome, values, decision in (future.result() for future in futures)
    ]


def solve_each(program: StochasticProgram, solver: Any, starts: Sequence[Start]) -> list[Attempt]:
    """A start that fails may have leapt the limit of a flat probability, so it is led back there."""
    starts[0].load(program)
    slopes = ProbabilitySlopes(program)
    attempts = _solve_with(slopes, program, solver, starts)
    failed = [i for i, attempt in enumerate(attempts) if slopes.pushes and not attempt.outcome.optimal]
    with program.substituted(slopes.lines()):
        rough = {position: _solve_from(program, solver, starts[position]) for position in failed}
    nearer = {position: Start(found.state) for position, found in rough.items() if found.outcome.optimal}
    for position, attempt in zip(
        nearer, _solve_with(slopes, program, solver, [*nearer.values()]), strict=True
    ):
        if attempt.outcome.optimal:
            attempts[position] = attempt
    return attempts


def _solve_with(
    slopes: ProbabilitySlopes, program: StochasticProgram, solver: Any, starts: Sequence[Start]
) -> list[Attempt]:
    """All starts share one form of the model at a time, so that a solver need not translate it for each."""
    attempts, unfinished = [], []
    with program.substituted(slopes.stand_ins()):
        for start in tqdm(starts, desc="Starts", disable=None, leave=False, delay=2):
            attempts.append(_solve_from(program, solver, start))
            if not slopes.are_exact():
                unfinished.append(len(attempts) - 1)
    for position in unfinished:
        attempts[position] = _solve_from(program, solver, Start(attempts[position].state))
    return attempts


def _solve_from(program: StochasticProgram, solver: Any, start: Start) -> Attempt:
    start.load(program)
    program.initialize()
    return Attempt(run_solver(solver, program.model), program.state(), program.decision())


def _solve_copy(parcel: bytes, point: np.ndarray) -> tuple[SolverStatus, list[float | None], np.ndarray]:
    model, solver = cloudpickle.loads(parcel)
    (attempt,) = solve_starts(StochasticProgram(model), solver, [point], None)
    return attempt.outcome, attempt.state.values, attempt.decision
