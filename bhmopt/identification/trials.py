"""For `cross_validate`: identification on some runs of a log, and predictions of the others."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.checks import by_name, whole_number
from bhmopt.data.logs import Log
from bhmopt.dynamics.logs import model_log
from bhmopt.dynamics.model import column_names
from bhmopt.dynamics.system import System
from bhmopt.filtering.initial import InitialStates
from bhmopt.identification.fit import identify
from bhmopt.identification.system import HybridSystem
from bhmopt.predictors.prediction import Prediction


@dataclass(frozen=True, eq=False)
class LogTrials:
    system: System
    log: Log
    #: The options of `identify` for each model.
    models: dict[str, dict[str, Any]]
    warm_up: int
    steps: int | None

    @classmethod
    def of(cls, system: System, log: Any, runs: Any, seed: int, options: dict[str, Any]) -> Self:
        options = options | {"seed": seed}
        time, steps = options.pop("time", None), options.pop("steps", None)
        warm_up = whole_number(options.pop("warm_up", 1), "warm_up", least=0)
        starts = by_name(options.get("initial") or {}, "initial").values()
        optional = [
            *system.parameters,
            *system.measurements,
            *(s.strip() for s in starts if isinstance(s, str)),
        ]
        columns = [*system.inputs, *(name for name in optional if name in column_names(log))]
        start = InitialStates.unknown(len(system.states)).updated(system, None, options.get("start")).start
        learned = list(options.get("priors") or ())
        read = model_log(
            system,
            log,
            columns,
            time=time,
            runs=runs,
            start=start,
            readings=system.measurements,
            unwanted=learned,
        )
        if start is not None:
            read, options["start"] = replace(read, clock=0 * read.clock), 0
        return cls(
            system, read, {"physics": options | {"discrepancy": False}, "hybrid": options}, warm_up, steps
        )

    @property
    def is_one_run(self) -> bool:
        """Its blocks can only be predicted from the earlier ones, since only the first has a known start."""
        return self.log.run[-1] == 0

    @property
    def groups(self) -> np.ndarray:
        return np.arange(len(self.log.run)) if self.is_one_run else self.log.run

    @property
    def outputs(self) -> list[str]:
        table = self.log.table
        return [name for name in self.system.measurements if name in table and table[name].notna().any()]

    @property
    def index(self) -> pd.Index:
        return self.log.table.index

    def fit(self, model: str, train: np.ndarray) -> HybridSystem:
        log = self.log
        return identify(
            self.system,
            log.table[train],
            time=(log.time + log.clock[log.run])[train],
            runs=log.run[train],
            **self.models[model],
        )

    def predict(
        self, learned: Any, train: np.ndarray, test: np.ndarray, wild: np.ndarray
    ) -> tuple[Prediction, pd.DataFrame]:
        """The prediction, and the readings that it has not seen."""
        table, time, run = self.log.table.copy(), self.log.time, self.log.run
        table.loc[wild, self.outputs] = np.nan
        rows, warm_up = (train | test, int(train.sum())) if self.is_one_run else (test, self.warm_up)
        prediction = learned.predict(
            table[rows], warm_up=warm_up, steps=self.steps, time=time[rows], runs=run[rows]
        )
        unseen = table.groupby(run).cumcount().to_numpy()[rows] >= warm_up
        readings = table[rows].reindex(columns=list(self.system.measurements))
        return prediction, readings.where(np.broadcast_to(unseen[:, None], readings.shape))
