"""Try several ways to solve one problem in turn, and keep a log of them for the user."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple


class SolveAttempt(NamedTuple):
    """One way to solve. Its result has `optimal` and `status`, and may have `iterations`."""

    #: What it does, in words for the user.
    name: str
    #: Takes the result kept so far, which is None at first. Returns None if it has nothing to try.
    run: Callable[[Any], Any]
    #: Whether to run it, given the result kept so far.
    when: Callable[[Any], bool] = lambda kept: not kept.optimal
    #: Whether to take its result even if that is not optimal, given the result kept so far.
    overrides: Callable[[Any], bool] = lambda kept: not kept.optimal


#: An attempt whose result is taken only if it is optimal.
optimal_only = partial(SolveAttempt, overrides=lambda _: False)


class AttemptRecord(NamedTuple):
    name: str
    status: str
    optimal: bool
    iterations: int
    seconds: float


class AttemptLog(list[AttemptRecord]):
    """The attempts that were made, in order. Print it, or pass it to `pandas.DataFrame`."""

    def run(self, attempts: Iterable[SolveAttempt]) -> Any:
        """Make and record each attempt that applies, and return the result that is kept."""
        kept = None
        for name, run, when, overrides in attempts:
            began = time.perf_counter()
            if (kept is None or when(kept)) and (new := run(kept)) is not None:
                iterations, seconds = getattr(new, "iterations", 0), time.perf_counter() - began
                self.append(AttemptRecord(name, new.status, new.optimal, iterations, seconds))
                kept = new if kept is None or new.optimal or overrides(kept) else kept
        return kept

    def __str__(self) -> str:
        return "\n".join(f"{r.name}: {r.status} ({r.iterations} iterations, {r.seconds:.3f} s)" for r in self)


class WarmThenCold(NamedTuple):
    """Ipopt's options for each try at a problem like one that was solved before."""

    warm: dict[str, Any]
    cold: dict[str, Any]
    #: With Ipopt's usual barrier and scaling.
    plain: dict[str, Any]

    def attempts(self, run: Callable[[dict[str, Any], Any], Any], last: Any) -> list[SolveAttempt]:
        """`run(options, solution)` takes the multipliers of the `last` solution, or of None."""
        return [
            SolveAttempt("warm start", lambda _: last and run(self.warm, last)),
            SolveAttempt("cold start", lambda _: run(self.cold, None)),
            SolveAttempt("cold start with Ipopt's scaling", lambda _: run(self.plain, None)),
        ]
