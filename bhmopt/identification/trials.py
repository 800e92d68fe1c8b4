"""For `cross_validate`: identification on some runs of a log, and predictions of the others."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from bhmopt.checks import whole_number
from bhmopt.data.censoring import with_signs
from bhmopt.data.logs import Log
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
        starts = InitialStates.unknown(len(system.states)).updated(
            system, options.get("initial"), options.get("start")
        )
        learned = list(options.get("priors") or ())
        limits = options.get("detection_limits")
        read = starts.read(system, log, learned=learned, time=time, runs=runs, detection_limits=limits).log
        if starts.start is not None:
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
        return list(self.log.y.dropna(axis=1, how="all"))

    @property
    def index(self) -> pd.Index:
        return self.log.table.index

    def fit(self, model: str, train: np.ndarray) -> HybridSystem:
        time = (self.log.time + self.log.clock[self.log.run])[train]
        return identify(
            self.system, self._cells()[train], time=time, runs=self.log.run[train], **self.models[model]
        )

    def predict(
        self, learned: Any, train: np.ndarray, test: np.ndarray, wild: np.ndarray
    ) -> tuple[Prediction, pd.DataFrame]:
        """The prediction, and the readings that it has not seen, but for those beyond a limit."""
        table, time, run = self._cells(), self.log.time, self.log.run
        table.loc[wild, self.outputs] = np.nan
        rows, warm_up = (train | test, int(train.sum())) if self.is_one_run else (test, self.warm_up)
        prediction = learned.predict(
            table[rows], warm_up=warm_up, steps=self.steps, time=time[rows], runs=run[rows]
        )
        unseen = table.groupby(run).cumcount().to_numpy()[rows] >= warm_up
        readings = self.log.y.mask((self.log.censored != 0) | wild[:, None])[rows]
        readings = readings.reindex(columns=list(self.system.measurements))
        return prediction, readings.where(np.broadcast_to(unseen[:, None], readings.shape))

    def _cells(self) -> pd.DataFrame:
        return pd.concat([self.log.x, with_signs(self.log.y, self.log.censored)], axis=1)
