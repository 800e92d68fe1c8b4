"""Running a user's function, on an executor or here, whatever becomes of each run."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from bhmopt.deadline import seconds_left
from bhmopt.errors import ModelError, listing

#: A run's outputs by name, or why it has none.
Outcome = dict[str, float] | str


@dataclass(frozen=True, eq=False)
class Simulator:
    function: Callable[..., Any]
    #: The inputs, then the parameters.
    names: tuple[str, ...]
    executor: Executor | None
    #: How many runs one calibration may add.
    budget: int
    #: By point, so that a calibration that is interrupted or repeated pays for no run twice.
    outcomes: dict[tuple[float, ...], Outcome] = field(default_factory=dict)

    def run(self, points: np.ndarray) -> dict[tuple[float, ...], Outcome]:
        """The outcome at each point that there was time for."""
        keys = list(dict.fromkeys(map(tuple, points.tolist())))
        arguments = {key: dict(zip(self.names, key, strict=True)) for key in keys if key not in self.outcomes}
        futures = {key: self._submit(own) for key, own in arguments.items()}
        try:
            for key, future in tqdm(
                futures.items(), "Running the simulator", disable=None, leave=False, delay=1
            ):
                if (left := seconds_left()) <= 0 and not (future and future.done()):
                    continue
                try:
                    patience = None if np.isinf(left) else max(left, 0)
                    outcome = future.result(patience) if future else _outcome(self.function, arguments[key])
                except ModelError:
                    raise
                except Exception as error:  # the executor's own, such as a worker that crashed
                    if future and not future.done():
                        continue
                    outcome = _described(error)
                self.outcomes[key] = outcome
        finally:
            for future in filter(None, futures.values()):
                future.cancel()
        return {key: self.outcomes[key] for key in keys if key in self.outcomes}

    def _submit(self, arguments: dict[str, float]) -> Future[Outcome] | None:
        if self.executor is None:
            return None
        try:
            return self.executor.submit(_outcome, self.function, arguments)
        except BrokenExecutor as error:
            # What crashed a worker would crash this process too.
            future: Future[Outcome] = Future()
            future.set_exception(error)
            return future
        except RuntimeError:  # it was shut down, as at the end of a `with` around `emulate` alone
            return None


def results_table(outcomes: Sequence[Outcome], outputs: Sequence[str]) -> np.ndarray:
    """(runs, outputs), with NaN for whatever is not a finite number."""
    rows = [
        [np.nan if isinstance(own, str) else own.get(name, np.nan) for name in outputs] for own in outcomes
    ]
    results = np.array(rows, dtype=float).reshape(len(rows), len(outputs))
    return np.where(np.isfinite(results), results, np.nan)


def first_failure(outcomes: Sequence[Outcome], outputs: Sequence[str]) -> str:
    for outcome, gaps in zip(outcomes, np.isnan(results_table(outcomes, outputs)), strict=True):
        if isinstance(outcome, str):
            return outcome
        if gaps.any():
            return (
                f"no finite value of {listing(name for name, gap in zip(outputs, gaps, strict=True) if gap)}"
            )
    return ""


def _outcome(function: Callable[..., Any], arguments: dict[str, float]) -> Outcome:
    try:
        result = function(**arguments)
    except Exception as error:
        return _described(error)
    if result is None:
        return "it returned None"
    named = result if hasattr(result, "items") else {"": result}
    try:
        return {str(name).strip(): np.asarray(value, dtype=float).item() for name, value in named.items()}
    except (TypeError, ValueError):
        kind = "a dict of something else" if isinstance(result, Mapping) else type(result).__name__
        raise ModelError(
            f"The simulator must return a number, or a dict of numbers by output name, not {kind}. For a "
            "profile, make time an input, and return the value at that time."
        ) from None


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
