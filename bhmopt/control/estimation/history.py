"""The estimator run over a log, so that a controller can start where the log ends."""

from typing import Any

import numpy as np

from bhmopt.control.estimation.belief import Belief
from bhmopt.control.estimation.kalman import Estimator
from bhmopt.control.estimation.late import observed
from bhmopt.dynamics.delays import refuse_varying
from bhmopt.dynamics.logs import model_log, refuse_impossible_inputs
from bhmopt.dynamics.model import column_names
from bhmopt.errors import DataError

# A filter has forgotten older samples, and a restart should not wait for a year's log.
_MOST_STEPS = 1000


def replay(estimator: Estimator, history: Any, belief: Belief, depth: int) -> tuple[Belief, np.ndarray]:
    """The belief after the last row's readings, and the last `depth` + 1 steps (steps, names).

    Across a gap in time or in a column, the inputs and parameters keep their values.
    """
    system, present = estimator.system, column_names(history)
    sensors = [n if n in present else system.prompt_states.get(n, n) for n in system.measurements]
    known = [*system.inputs, *system.logged_parameters(history)]
    log = model_log(system, history, [*sensors, *known], role="history")
    refuse_impossible_inputs(system, log)
    log.check_period("history")
    last = log.run == log.run[-1]
    steps = np.append(0, np.rint(np.diff(log.time[last]) / system.dt).cumsum()).astype(int)
    table = log.table[last].groupby(steps).last()
    steps = np.arange(max(steps[-1] - _MOST_STEPS, 0), steps[-1] + 1)
    settings = table[known].ffill().bfill().reindex(steps, method="ffill")
    if len(absent := settings.columns[settings.isna().any()]):
        raise DataError(f"history has no value of {absent[0]!r}.")
    rows = np.array(system.values(settings), dtype=float)
    readings = table.reindex(steps)[sensors].to_numpy()
    refuse_varying(system, rows[:, system.input_columns.stop :], "history")

    record, first = rows[:1].repeat(depth + 1, axis=0), system.input_columns.stop
    for step, (row, reading) in enumerate(zip(rows, readings, strict=True)):
        started = belief.started
        values = np.append(estimator.acting(record)[:first], row[first:])
        belief = observed(estimator, belief, record, reading, values)
        rows[step] = estimator.values_at(belief.mean, row)
        record = np.vstack([record[1:], rows[step]]) if started else np.tile(rows[step], (depth + 1, 1))
    return belief, record
