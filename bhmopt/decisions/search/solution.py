"""What `bo.solve` found."""

from dataclasses import dataclass

import pandas as pd

from bhmopt.display import Report
from bhmopt.solver.attempts import AttemptLog


@dataclass(frozen=True, repr=False, eq=False)
class Solution(Report):
    """The best decision, which is also loaded into the model."""

    #: The objective, with every risk measure evaluated on the whole posterior.
    objective: float
    #: Its standard error from the finite number of draws. NaN if no risk measure stands in the objective.
    monte_carlo_error: float
    #: The variables that feed the uncertain blocks, by name.
    decision: pd.Series
    #: A row for each risk measure, as `UncertainBlock.check` gives.
    risks: pd.DataFrame
    #: Every distinct optimum found, best first: its decision, objective, and how many starts reached it.
    local_optima: pd.DataFrame
    #: Inputs that lie outside the range of the training data, where the prediction is an extrapolation.
    outside_data: pd.DataFrame
    starts: int
    failed_starts: int
    #: Every local solve, with how it ended. Print it, or pass it to `pandas.DataFrame`.
    attempts: AttemptLog

    def _report(self) -> list[str | pd.DataFrame]:
        error = f" ± {self.monte_carlo_error:.2g} (Monte Carlo)" if self.monte_carlo_error > 0 else ""
        parts: list[str | pd.DataFrame] = [f"Objective {self.objective:.6g}{error}"]
        if len(self.decision):
            parts.append(", ".join(f"{name} = {value:.6g}" for name, value in self.decision.items()))
        if len(self.risks):
            parts.append(self.risks)
        if len(self.local_optima) > 1:
            parts += [f"Local optima from {self.starts} starts:", self.local_optima]
        if len(self.outside_data):
            parts += ["Outside the training data:", self.outside_data]
        return parts
