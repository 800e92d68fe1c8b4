"""A fit's rows and options, and how new rows join them."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from bhmopt.calibration.clock import Clock
from bhmopt.calibration.options import FitOptions
from bhmopt.calibration.updating import Refit
from bhmopt.data.cells import label_text, labelled
from bhmopt.data.censoring import with_side_columns, with_signs
from bhmopt.data.columns import named_table
from bhmopt.data.dataset import Dataset, split_runs
from bhmopt.data.tables import numeric_table
from bhmopt.errors import DataError, ModelError, listing
from bhmopt.inference.saved_priors import plain, plain_prior, restored_prior
from bhmopt.predictors.signature import Signature
from bhmopt.storage import UNSAVED, Caching, changed

#: The fields of a `Recipe`, for `@stored`.
RECIPE_KEYS = "x y runs run_column noise_sd noise_by_row options unsaved censored"


@dataclass(frozen=True, eq=False)
class Recipe(Refit, Caching):
    """A subclass names the fit. The glass box, levels, run labels and units are read from the model."""

    option_class: ClassVar[type[FitOptions]] = FitOptions

    x: pd.DataFrame
    y: pd.DataFrame
    #: Each row's position among the model's run labels, and the column of X that held them, if one did.
    runs: np.ndarray
    run_column: str | None
    #: The known standard deviation of each entry of `y`, or NaN; and the outputs that had one for each row.
    noise_sd: np.ndarray
    noise_by_row: tuple[str, ...]
    options: dict[str, Any]
    #: Options that are not plain data. Their values last until the model is saved or pickled.
    unsaved: tuple[str, ...]
    unsaved_values: dict[str, Any] | None = field(default=None, metadata=UNSAVED)
    #: As in `Dataset`. None in files from before there were detection limits.
    censored: np.ndarray | None = None

    @classmethod
    def of(cls, rows: Dataset, runs: Any, given: FitOptions) -> Self:
        """From the fit's `runs` and other options, as the user gave them."""
        options, unsaved = {}, {}
        for name, value in vars(given).items():
            try:
                options[name] = (
                    {key: plain_prior(prior) for key, prior in value.items()}
                    if name == "priors"
                    else plain(value)
                )
            except TypeError:
                unsaved[name] = dict(value) if isinstance(value, Mapping) else value
        column = runs.name if isinstance(runs, pd.Series) else runs
        by_row = (rows.noise_sd != rows.noise_sd[0]).any(axis=0) & _known(rows.noise_sd)
        return cls(
            x=rows.x,
            y=rows.y,
            runs=rows.run,
            run_column=column if isinstance(column, str) else None,
            noise_sd=rows.noise_sd,
            noise_by_row=tuple(rows.y.columns[by_row]),
            options=options,
            unsaved=tuple(unsaved),
            unsaved_values=unsaved,
            censored=rows.censored,
        )

    @staticmethod
    @abstractmethod
    def function() -> Callable[..., Any]:
        """The fit."""

    def leading_arguments(self, model: Any) -> tuple[Any, ...]:
        """What the fit takes before X and Y."""
        return ()

    def with_rows(self, model: Any, X: Any, Y: Any, runs: Any, noise_sd: Any, options: dict[str, Any]) -> Any:
        signature = model.signature
        times = _new_times(model.clock, X, options.pop("time", None))
        options = self._options(signature, options)
        labels = self._run_labels(model, X, runs)
        levels = _all_levels(signature, X)
        x = numeric_table(X, "X", columns=signature.inputs, keep_empty_rows=True, levels=levels)
        cells = with_side_columns(named_table(Y, "Y", columns=signature.outputs))
        y = numeric_table(cells, "Y", columns=list(cells), allow_missing=True, keep_empty_rows=True)
        if y.isna().all(axis=None):
            raise DataError(f"Y has no values of {listing(y)}.")
        # An output that was not measured in the new rows is only a gap among all rows.
        unmeasured = y.columns[y.isna().all()]
        if isinstance(noise_sd, Mapping | pd.DataFrame):
            noise_sd = {name: sd for name, sd in noise_sd.items() if name not in unmeasured}
        new = Dataset.of(
            x, y.drop(columns=unmeasured), runs=labels, noise_sd=noise_sd, allow_missing_outputs=True
        )
        index = _joined_labels(self.x.index, new.x.index)
        tables = (
            (labelled(self.x, signature.levels), labelled(new.x, levels)),
            (with_signs(self.y, self.censored), with_signs(new.y, new.censored)),
        )
        x, y = (pd.concat(pair, ignore_index=True).set_axis(index) for pair in tables)
        if labels is not None:
            options["runs"] = pd.Series(
                [*np.take(model.run_labels, self.runs), *np.take(new.labels, new.run)],
                index,
                dtype="category",
                name=self.run_column,
            )
        x = x.astype(dict.fromkeys(levels, "category"))
        if (clock := model.clock) is not None:
            options["time"] = clock.stamps(np.r_[clock.times, times[new.positions]]).set_axis(index)
        updated = self.function()(*self.leading_arguments(model), x, y, noise_sd=self._noise(new), **options)
        if clock is None:
            return updated
        updated = changed(updated, clock=replace(updated.clock, required=clock.required))
        return updated if clock.chosen is None else updated.at(clock.stamps(clock.chosen)[0])

    def _options(self, signature: Signature, changes: dict[str, Any]) -> dict[str, Any]:
        options = {**self.options, **(self.unsaved_values or {}), "units": signature.units}
        known = [*(option.name for option in fields(self.option_class)), "units"]
        if unknown := [name for name in options | changes if name not in known]:
            raise ModelError(f"update has no option {listing(unknown)}. It takes {listing(known)}.")
        if lost := [name for name in self.unsaved if name not in options | changes]:
            raise ModelError(
                f"This model was saved without its {listing(lost)}, since a file holds only numbers, text "
                f"and SciPy's named distributions. Give them again: update(X, Y, {lost[0]}=...)."
            )
        if "priors" in self.options and "priors" not in changes:
            options["priors"] = {name: restored_prior(saved) for name, saved in options["priors"].items()}
        return options | changes

    def _run_labels(self, model: Any, X: Any, runs: Any) -> np.ndarray | None:
        if not model.run_labels:
            if runs is not None:
                raise ModelError("This model's own rows have no runs. Fit all rows afresh, with runs=.")
            return None
        table = named_table(X, "X")
        if runs is None and self.run_column in [*table, *table.index.names]:
            runs = self.run_column
        if runs is None:
            raise ModelError(
                "This model has runs, so update needs runs=, with a label for each new row. A label among "
                f"{listing(model.run_labels)} continues that run, and any other starts a new one."
            )
        return np.asarray(split_runs(X, runs, "X")[1])

    def _noise(self, new: Dataset) -> dict[str, Any]:
        """`noise_sd` for all rows."""
        given = pd.DataFrame(new.noise_sd, columns=new.y.columns).reindex(columns=self.y.columns)
        joined: dict[str, Any] = {}
        for name, old, known in zip(self.y, self.noise_sd.T, _known(self.noise_sd), strict=True):
            sd = given[name].to_numpy()
            if not known:
                if _known(sd):
                    raise ModelError(
                        f"This model learned the noise of {name!r}, so new rows cannot state theirs. Leave "
                        "it out of noise_sd, or fit all rows afresh."
                    )
            elif name not in self.noise_by_row and (not _known(sd) or (sd == old[0]).all()):
                joined[name] = old[0]
            elif _known(sd) or name not in new.y:
                joined[name] = np.r_[old, sd]
            else:
                raise ModelError(
                    f"This model's rows each have a noise_sd for {name!r}, so update needs noise_sd= too."
                )
        return joined


def _new_times(clock: Clock | None, X: Any, time: Any) -> np.ndarray:
    if clock is None:
        if time is not None:
            raise ModelError("This model's own rows have no times. Fit all rows afresh, with time=.")
        return np.empty(0)
    times = clock.of_rows(X, time)
    if not np.isnan(times).all():
        return times
    if clock.required and clock.chosen is None:
        raise ModelError("This model has time, so update needs time=, with the time of each new row.")
    return np.full(len(times), clock.now)


def _known(sd: np.ndarray) -> Any:
    return ~np.isnan(sd).all(axis=0)


def _all_levels(signature: Signature, X: Any) -> dict[str, list[str]]:
    """The levels of each categorical input, with those that `X` adds."""
    table = named_table(X, "X", columns=signature.inputs)
    levels = {}
    for name, old in signature.levels.items():
        added = {label_text(label) for label in table[name].dropna()} - {"", *old}
        if twins := sorted(new for new in added if new.casefold() in map(str.casefold, old)):
            raise DataError(
                f"Column {name!r} of X has {listing(twins)}, which differs only in its capitals from one of "
                f"{listing(old)}. Spell it as before."
            )
        levels[name] = sorted({*old, *added})
    return levels


def _joined_labels(old: pd.Index, new: pd.Index) -> pd.Index:
    """Each small table is numbered from 0, and a report that named row 0 would then not say which."""
    if old.dtype.kind in "iu" and new.dtype.kind in "iu" and new.isin(old).any():
        new = pd.RangeIndex(len(new)) + old.max() + 1
    return old.append(new)
