"""The log that a model was fitted to, and how a new log joins it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from bhmopt.data.logs import Log
from bhmopt.dynamics.system import System
from bhmopt.storage import stored


@stored("PastLog", "table sides run time clock")
@dataclass(frozen=True, eq=False)
class PastLog:
    """The rows that a model was fitted to, run by run. Times count from each run's start."""

    table: pd.DataFrame
    sides: pd.DataFrame
    run: np.ndarray
    time: np.ndarray
    #: What each run's clock shows at its start.
    clock: np.ndarray

    @classmethod
    def of(cls, log: Log) -> Self:
        return cls(log.table, log.sides, log.run, log.time, log.clock)

    def joined(self, new: Log, system: System) -> Log:
        """These runs and then the `new` ones. A reading that is in both counts once."""
        table = pd.concat([self.table, new.table])
        for name, default in system.parameters.items():
            if name in table and name not in self.table.columns.intersection(new.table.columns):
                lacking = (np.arange(len(table)) < len(self.table)) == (name in new.table)
                table.loc[lacking, name] = default
        run = np.append(self.run, new.run + self.run[-1] + 1)
        time = np.append(self.time, new.time)
        clock = np.append(self.clock, new.clock)
        rows = pd.util.hash_pandas_object(
            pd.DataFrame(np.column_stack([table, time + clock[run]])), index=False
        )
        old, given = rows[: len(self.table)], rows[len(self.table) :]
        # A run that has grown replaces its shorter self, and a copy of an old run is left out.
        outgrown = old.isin(given).groupby(self.run).transform("all").to_numpy()
        seen = given.isin(old[~outgrown])
        kept = ~np.append(outgrown, seen.groupby(new.run).transform("all"))
        # Where an old run's end overlaps a new run's start, the new one keeps the readings.
        leading = given.isin(old).groupby(new.run).cummin()
        repeated = old.isin(given[kept[len(old) :] & leading])
        overlap = repeated[::-1].groupby(self.run[::-1]).cummin()[::-1]
        sensors = table.columns.intersection(system.measurements)
        table.loc[np.append(overlap, np.zeros(len(given), bool)), sensors] = np.nan
        runs, run = np.unique(run[kept], return_inverse=True)
        labels = tuple(map(str, runs))
        joined = Log.from_table(
            table[kept], list(sensors), run=run, labels=labels, time=time[kept], dt=new.dt
        )
        sides = pd.concat([self.sides, new.sides])[sensors].where(table[sensors].notna().to_numpy()).fillna(0)
        return replace(joined, clock=clock[runs], censored=sides[kept].to_numpy(dtype=int))
