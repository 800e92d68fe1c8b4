"""What one step of the controller returns."""

import math
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd

from bhmopt.control.planning.optimizer import Violation
from bhmopt.display import Report
from bhmopt.solver.attempts import AttemptLog

Status = Literal["optimal", "limit violated", "unsettled", "time limit", "solve failed", "bad measurement"]


@dataclass(frozen=True, repr=False)
class Step(Report):
    """The `inputs` to apply now, and how far to trust them.

    `status` is one of:

    - "optimal": every limit holds on every branch;
    - "limit violated": no plan holds them, and this one has the least `violations`;
    - "unsettled": the plan holds them, but the predictor does not confirm the plan's first step;
    - "time limit": the solver did not finish, and `inputs` is the best that was found in time;
    - "solve failed": `inputs` is the fallback, and `message` says why;
    - "bad measurement": `message` says which. `inputs` is planned from the others, or is the fallback.
    """

    inputs: dict[str, float]
    status: Status
    #: The parameters' values at this step.
    parameters: dict[str, float]
    #: The estimate of each state, and its standard deviation (NaN where no noise is known to tell it).
    state: dict[str, float]
    state_std: dict[str, float]
    #: The measurements that were held back as wild, until the next ones tell whether the plant has changed.
    rejected: tuple[str, ...] = ()
    message: str = ""
    violations: tuple[Violation, ...] = ()
    #: The plan's expected stage and terminal costs.
    cost: float = math.nan
    #: Each solve that the step took, with its status and time.
    attempts: AttemptLog = field(default_factory=AttemptLog, compare=False)
    #: The share of the last 50 measurements that fell within the branches.
    coverage: float = math.nan
    #: The largest factor by which recent errors have raised an output's standard deviation.
    widening: float = 1.0
    #: How far the predictor's inputs lie outside the box of its training data, as a share of the box's width.
    distance: float = 0.0

    @property
    def ok(self) -> bool:
        """False if the solve failed or a limit cannot be held."""
        return self.status == "optimal"

    @property
    def solves(self) -> int:
        return len(self.attempts)

    def _report(self) -> list[str | pd.DataFrame]:
        inputs = ", ".join(f"{name} = {value:.5g}" for name, value in self.inputs.items())
        return [f"Step ({self.status}): {inputs}", *([self.message] if self.message else [])]
