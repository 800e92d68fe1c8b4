"""What a fit says about a model, in tables and in plain sentences."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from bhmopt.display import Report
from bhmopt.storage import stored


@stored("FitReport", "parameters correlation sensitivity other_fits suspects findings notes left_out")
@dataclass(frozen=True, repr=False, eq=False)
class FitReport(Report):
    """What the data say about a model. Printing it gives the findings first, then the tables."""

    #: A row for each parameter: its best fit and standard error, and the posterior's 5%, median and 95%.
    #: A network or a GP has none.
    parameters: pd.DataFrame = field(
        default_factory=lambda: pd.DataFrame(columns=["best fit", "standard error"])
    )
    #: The correlation between the errors of the best fit's parameters.
    correlation: pd.DataFrame = field(default_factory=pd.DataFrame)
    #: Which inputs matter: the share of each output's variation (a column) that involves each input (a row).
    sensitivity: pd.DataFrame = field(default_factory=pd.DataFrame)
    #: Other parameter sets that fit about as well as the best, one in each row.
    other_fits: pd.DataFrame = field(default_factory=pd.DataFrame)
    suspects: pd.Index = field(default_factory=lambda: pd.Index([]))
    #: What needs attention, in a sentence or two each.
    findings: tuple[str, ...] = ()
    #: What is good to know, and needs no action.
    notes: tuple[str, ...] = ()
    #: How well rows that the fit did not see are predicted, with a row for each output. It may be empty.
    left_out: pd.DataFrame = field(default_factory=pd.DataFrame)

    @property
    def best_fit(self) -> pd.Series:
        """The least-squares fit of the physics alone, within the priors' bounds, without wild values."""
        return self.parameters["best fit"]

    @property
    def standard_error(self) -> pd.Series:
        """The standard errors of `best_fit`, which take the physics as right."""
        return self.parameters["standard error"]

    @property
    def suspect_rows(self) -> list[Any]:
        """The labels of the rows that hold a wild value, which the fit ignores."""
        return self.suspects.tolist()

    def _report(self) -> list[str | pd.DataFrame]:
        parts: list[str | pd.DataFrame] = [*(self.findings or ["Nothing in this fit needs action."])]
        if len(self.parameters):
            parts += ["The least-squares fit of the physics alone, beside the posterior:", self.parameters]
        if len(self.left_out):
            parts += ["On left-out rows:", self.left_out]
        if len(self.other_fits):
            parts += ["Other parameter sets that fit about as well:", self.other_fits]
        if len(self.sensitivity) > 1:
            parts += [
                "The share of each output's variation that involves each input:",
                self.sensitivity.round(2),
            ]
        return [*parts, *self.notes]
