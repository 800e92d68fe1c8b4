"""A glass box from any Python function, or from a table of its runs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.calibration.emulation.design import fitted_emulator, joined, spread_over
from bhmopt.calibration.emulation.fit import MOST_RUNS
from bhmopt.calibration.emulation.simulator import Simulator, first_failure, results_table
from bhmopt.checks import whole_number
from bhmopt.data.columns import named_table
from bhmopt.data.tables import numeric_table
from bhmopt.deadline import time_limited
from bhmopt.errors import DataError, FitError, LimitError, ModelError, listing
from bhmopt.physics.emulator import Emulator
from bhmopt.physics.ranges import InputRanges

_RUNS_PER_COORDINATE = 10  # the usual size of a first design
# A table's ranges reach this many average gaps past its last runs, as a random design's nominal ones do.
_GAPS, _MOST_PADDING = 5, 0.1


def emulate(
    simulator: Callable[..., Any] | pd.DataFrame,
    *,
    inputs: Mapping[str, tuple[float, float]] | Sequence[str],
    parameters: Mapping[str, tuple[float, float]] | Sequence[str],
    outputs: Sequence[str] | None = None,
    initial_runs: int | None = None,
    max_runs: int | None = None,
    executor: Executor | None = None,
    time_limit: float | None = None,
    seed: int | None = 0,
) -> Emulator:
    """Make a glass box of a simulator that bhmopt cannot trace, such as one that calls `solve_ivp`.

    The emulator's own error goes into the posterior, and into every prediction and decision. Given a
    function, `bo.calibrate` adds runs where the posterior lies, until that error no longer matters.

    Args:
        simulator: A function of one number for each input and parameter, by name, that returns a number or a
            dict of numbers. A run that raises or gives NaN is left out. Or a table with a row for each run.
        inputs: `(low, high)` for each input. For a table, the columns' names are enough.
        parameters: The same for each parameter. The posterior stays within these ranges.
        outputs: The outputs to keep. By default all that the function returns, or the table's other columns.
        initial_runs: How many runs to spread over the ranges now. By default 10 for each input and parameter.
        max_runs: The most runs, with those that a calibration adds. By default 200, and 50 more for each
            parameter after the third.
        executor: Any `concurrent.futures.Executor`, for these runs and later ones. The result is the same.
        time_limit: Seconds after which no more of the first runs are started or waited for.
        seed: Shifts the first runs.
    """
    x, theta = _names(inputs, "inputs"), _names(parameters, "parameters")
    wanted = None if outputs is None else _names(outputs, "outputs")
    names = [*x, *theta, *(wanted or ())]
    if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise ModelError(f"{listing(repeated)} names more than one input, parameter or output.")
    if not callable(simulator):
        options = {"initial_runs": initial_runs, "max_runs": max_runs, "executor": executor}
        if given := [name for name, value in options.items() if value is not None]:
            raise ModelError(f"A table cannot be run, so leave out {listing(given)}.")
        return _from_table(simulator, inputs, parameters, wanted)
    ranges = _ranges(inputs, "inputs"), _ranges(parameters, "parameters")
    _check_signature(simulator, x + theta)
    if not (executor is None or callable(getattr(executor, "submit", None))):
        raise ModelError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}.")
    least, size = _fewest_runs(len(x + theta)), _RUNS_PER_COORDINATE * len(x + theta)
    if initial_runs is not None:
        size = whole_number(initial_runs, "initial_runs", least=least, most=MOST_RUNS)
    most = max(200, 50 * (len(theta) + 1), size) if max_runs is None else max_runs
    most = whole_number(most, "max_runs", least=initial_runs or least, most=MOST_RUNS)
    size = initial_runs or max(least, min(size, most // 2))
    runner = Simulator(simulator, x + theta, executor, most - size)
    with time_limited(time_limit, ""):
        done = runner.run(spread_over(joined(*ranges), size, np.random.default_rng(seed)))
    outcomes = list(done.values())
    returned = tuple(dict.fromkeys(name for own in outcomes if not isinstance(own, str) for name in own))
    if returned and (absent := [name for name in wanted or () if name not in returned and returned != ("",)]):
        raise ModelError(f"outputs names {listing(absent)}, but the simulator returns {listing(returned)}.")
    if returned == ("",) and len(wanted or ()) > 1:
        raise ModelError(
            f"outputs names {listing(wanted or ())}, but the simulator returns one number. Return a dict."
        )
    kept = returned if wanted is None or returned == ("",) else wanted
    results, failure = results_table(outcomes, kept), first_failure(outcomes, kept)
    if (good := int(np.isfinite(results).sum(axis=0).min()) if kept else 0) < least:
        if len(done) < size:
            raise LimitError(f"Only {good} runs ended within time_limit, and an emulator needs {least}.")
        raise FitError(
            f"Only {good} of the simulator's {size} runs gave a value, and an emulator needs {least}. The "
            f"first failure was {failure}. Try one run by hand, or narrow the ranges."
        )
    box = fitted_emulator(*ranges, kept, np.array(list(done)), results, failure)
    box = replace(box, simulator=runner)
    return box.called(wanted[0]) if wanted else box


def _fewest_runs(coordinates: int) -> int:
    """Enough to see a slope in each direction, and a miss."""
    return 2 * coordinates + 2


def _names(given: Any, role: str) -> tuple[str, ...]:
    given = [given] if isinstance(given, str) else given
    if not isinstance(given, Mapping | Sequence | pd.Index) or not len(given):
        raise ModelError(f"{role} must hold at least one name, not {given!r}.")
    return tuple(str(name).strip() for name in given)


def _ranges(given: Any, role: str) -> InputRanges:
    if not isinstance(given, Mapping):
        raise ModelError(f'For a function, {role} must give each range by name, such as {{"k": (0.1, 3)}}.')
    ends = []
    for name, pair in given.items():
        try:
            low, high = map(float, pair)
        except (TypeError, ValueError):
            low = high = np.nan
        if not 0 < high - low < np.inf:
            raise ModelError(f"The range of {name!r} must be finite (low, high), low first, not {pair!r}.")
        ends.append((low, high))
    return InputRanges(_names(given, role), *np.array(ends).T)


def _check_signature(function: Callable[..., Any], names: Sequence[str]) -> None:
    try:
        inspect.signature(function).bind(**dict.fromkeys(names))
    except TypeError as error:
        raise ModelError(f"The simulator must take {listing(names)} by name ({error}).") from None
    except ValueError:  # compiled code may have no signature
        pass


def _from_table(table: Any, inputs: Any, parameters: Any, wanted: tuple[str, ...] | None) -> Emulator:
    names = _names(inputs, "inputs") + _names(parameters, "parameters")
    given = numeric_table(table, "The table", columns=names)
    outputs = wanted or tuple(name for name in named_table(table, "The table") if name not in names)
    if not outputs:
        raise DataError(f"The table has no column but {listing(names)}, so it holds no output.")
    # A solver that diverged may have left an infinity, which is a failed run like any other.
    cleaned = pd.DataFrame(named_table(table, "The table", columns=names + outputs)).replace(
        [np.inf, -np.inf], np.nan
    )
    results = numeric_table(cleaned, "The table", allow_missing=True)[list(outputs)].to_numpy()
    # A run that was pasted twice is one run.
    rows = np.hstack([given.to_numpy(), results])
    points, results = np.split(rows[~pd.DataFrame(rows).duplicated()], [len(names)], axis=1)
    if len(points) > MOST_RUNS:
        raise LimitError(
            f"The table has {len(points):,} runs, and the limit is {MOST_RUNS:,}. Sample its rows."
        )
    for name, count in zip(outputs, np.isfinite(results).sum(axis=0), strict=True):
        if count < (least := _fewest_runs(len(names))):
            raise DataError(
                f"The table has {count} runs with a value of {name!r}, and an emulator needs {least}."
            )
    ranges = [
        _table_ranges(given, own, role) for own, role in ((inputs, "inputs"), (parameters, "parameters"))
    ]
    return fitted_emulator(ranges[0], ranges[1], outputs, points, results, "the table has no value")


def _table_ranges(table: pd.DataFrame, given: Any, role: str) -> InputRanges:
    own = table[list(_names(given, role))]
    if constant := list(own.columns[own.nunique() == 1]):
        raise DataError(
            f"{listing(constant)} is the same in every run, so its effect is unknown. Leave it out."
        )
    low, high = own.min().to_numpy(), own.max().to_numpy()
    if isinstance(given, Mapping):
        ranges = _ranges(given, role)
        for row in np.flatnonzero(ranges.outside(own.to_numpy()).any(axis=1))[:1]:
            raise DataError(f"In row {own.index[row]} of the table, {ranges.breach(own.to_numpy()[row])}.")
        return ranges
    padding = (high - low) * np.minimum(_GAPS / own.nunique().to_numpy(), _MOST_PADDING)
    return InputRanges(tuple(own), np.where(low < 0, low - padding, (low - padding).clip(0)), high + padding)
