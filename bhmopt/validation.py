"""Whether a learned model beats the plain one, on whole runs or blocks of time that neither has seen."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import bdtr
from tqdm.auto import tqdm

from bhmopt.calibration.clock import split_time
from bhmopt.calibration.gp_fit import fit_gp
from bhmopt.calibration.hybrid_fit import calibrate
from bhmopt.checks import whole_number
from bhmopt.data.cells import labelled
from bhmopt.data.censoring import with_signs
from bhmopt.data.columns import as_frame, named_table
from bhmopt.data.dataset import Dataset
from bhmopt.data.stamps import parse_stamps
from bhmopt.display import Report
from bhmopt.dynamics.system import System
from bhmopt.errors import BhmoptError, DataError, ModelError, listing
from bhmopt.identification.trials import LogTrials
from bhmopt.networks.fit import fit_affine, fit_bnn
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.estimates import suspect_finding
from bhmopt.predictors.prediction import Prediction, check_level

Fitter = Callable[[pd.DataFrame, pd.DataFrame], Predictor]
#: A change in RMSE or CRPS counts if it is this large, and larger than its standard error over the folds.
LEAST_CHANGE = 0.05
_GP_OPTIONS = ("input_bounds", "kernel", "noise_sd", "positive", "robust", "units")


@dataclass(frozen=True, repr=False, eq=False)
class Validation(Report):
    """How each model predicted the rows that it had not seen."""

    #: `rmse`, `crps` and the intervals' `coverage`, indexed by output and model.
    scores: pd.DataFrame
    #: For each output, whether the last model is clearly better than the first.
    helps: dict[str, bool]
    #: The conclusions in words, a line each.
    verdict: str
    #: A row for each model, output and held-out row: `fold`, `observed`, `mean`, `std`, `cdf` and `crps`.
    predictions: pd.DataFrame
    level: float

    def _report(self) -> list[str | pd.DataFrame]:
        title = f"{self.predictions['fold'].nunique()} held-out folds; coverage of {self.level:.0%} intervals"
        return [title, self.scores, *self.verdict.splitlines()]


def cross_validate(
    X: Any,
    Y: Any,
    *,
    glass_box: Any = None,
    models: Mapping[str, Fitter] | None = None,
    runs: Any = None,
    folds: int = 5,
    forward: bool = False,
    level: float = 0.9,
    seed: int = 0,
    **options: Any,
) -> Validation:
    """Fit each model without one fold of the rows, score it on that fold, and say what the learning adds.

    With a `glass_box` the models are the calibrated glass box, a GP and the hybrid model. Without one they
    are the affine fit and the network. `cross_validate(system, log, ...)` compares the plain fit of a
    `bo.System` with its hybrid, on free runs.

    Args:
        glass_box: As for `bo.calibrate`.
        models: Your own to compare: a function `fit(X, Y)` by name, the baseline first, the candidate last.
        runs: Each row's run, as a column of `X` (which is then no input) or a list. Runs are left out whole.
            Without it the folds are consecutive blocks of rows, or of `time=` if that is among the options.
        folds: How many folds. With fewer runs or rows than this, each is left out in turn.
        forward: Train only on earlier folds, as a forecast must. The first fold is then never scored.
        level: The probability of the central intervals whose coverage is counted.
        options: Passed to `bo.calibrate` (`priors=` is needed), to `bo.fit_bnn` or to `bo.identify`. For a
            system, `warm_up=` and `steps=` go to `predict`.
    """
    check_level(level)
    whole_number(folds, "folds", least=2)
    trials: _TableTrials | LogTrials
    if isinstance(glass_box, System):
        # With the inputs and the measurements in two tables, as for any other glass box.
        log, readings = named_table(X, "X"), named_table(Y, "Y")
        if len(unmatched := readings.index.difference(log.index)):
            raise DataError(f"Y has the row {unmatched[0]}, which X lacks. Give both tables the same index.")
        X, Y, glass_box = glass_box, log.assign(**dict(readings.items())), None
    if not isinstance(X, System):
        trials = _TableTrials.of(X, Y, runs, glass_box, models, seed, options)
    elif glass_box is None and models is None:
        trials = LogTrials.of(X, Y, runs, seed, options)
        forward = forward or trials.is_one_run
    else:
        raise ModelError("A system is compared with its own plain fit, so leave out glass_box= and models=.")
    count = trials.groups.max() + 1
    if count == 1:
        raise DataError(
            "There is only one run or row, so nothing can be left out. Leave out runs=, or add data."
        )
    fold_of = trials.groups * min(folds, count) // count

    names = list(trials.models)
    scored_folds = range(int(forward), fold_of.max() + 1)
    train = {fold: fold_of < fold if forward else fold_of != fold for fold in scored_folds}
    fitted = {}
    for fold, name in tqdm(list(product(train, names)), desc="Validating", disable=None, leave=False):
        with _in_fold(fold, name):
            fitted[fold, name] = trials.fit(name, train[fold])
    # One wild reading would outweigh every other error. It is wild if most fits that met it said so.
    votes = [
        rows * (2 * trials.index.isin(fitted[fold, names[-1]].suspect_rows) - 1)
        for fold, rows in train.items()
    ]
    wild = np.sum(votes, axis=0) > 0
    parts = []
    for (fold, name), model in fitted.items():
        with _in_fold(fold, name):
            scored = _scored(*trials.predict(model, train[fold], fold_of == fold, wild))
        parts.append(scored.assign(model=name, fold=fold + 1))
    result = _summary(pd.concat(parts, ignore_index=True), names, trials.outputs, level)
    unscored = [f"{line} It is not scored." for line in suspect_finding(trials.index[wild])]
    return replace(result, verdict="\n".join([result.verdict, *unscored]))


@contextmanager
def _in_fold(fold: int, model: str) -> Iterator[None]:
    try:
        yield
    except BhmoptError as error:
        raise type(error)(f"In fold {fold + 1}, with the model {model!r}: {error}") from error


@dataclass(frozen=True, eq=False)
class _TableTrials:
    """Fits to some rows of a table, and predictions of others."""

    X: pd.DataFrame
    Y: pd.DataFrame
    #: As in `Dataset`. A reading beyond a detection limit is fitted, but has no error to score.
    censored: np.ndarray
    #: Each row's run or position, numbered from 0 in order of appearance.
    groups: np.ndarray
    models: Mapping[str, Callable[..., Predictor]]
    #: Options with a value for each row, which are cut to the rows of each fit.
    by_row: dict[str, Any]

    @classmethod
    def of(
        cls, X: Any, Y: Any, runs: Any, glass_box: Any, models: Any, seed: int, options: dict[str, Any]
    ) -> Self:
        fitters = _fitters(glass_box, models, seed, options)
        X = as_frame(X, "X")
        has_gaps = glass_box is not None or models is not None
        time = options.get("time")
        may_drift = glass_box is not None and options.get("method") != "sequential"
        if may_drift:
            X, time = split_time(X, time)
        rows = Dataset.of(
            X,
            Y,
            runs=runs,
            time=time,
            allow_missing_outputs=has_gaps,
            allow_censored=has_gaps,
            detection_limits=options.get("detection_limits"),
        )
        by_row = {
            name: _rows_of(options[name], rows.positions, len(X)) for name in {"noise_sd"} & set(options)
        }
        groups = np.arange(len(rows.x))
        if time is not None and rows.time is not None:
            # Under a name that no input has, a model finds the times of the rows that it is to predict.
            name = max(rows.x, key=len) + " when"
            stamps = parse_stamps(time.iloc[rows.positions], "X") if may_drift else rows.time
            by_row["time"] = pd.Series(stamps, rows.x.index, name=name)
            groups = np.unique(rows.time, return_inverse=True)[1]
        if rows.labels:
            groups = pd.factorize(rows.run)[0]
            if models is None and options.get("method") != "sequential":
                by_row["runs"] = np.array(rows.labels)[rows.run]
        table = labelled(rows.x, rows.levels)
        table.attrs = {name: mark for name, mark in X.attrs.items() if name == "time_order"}
        return cls(table, rows.y, rows.censored, groups, fitters, by_row)

    @property
    def outputs(self) -> list[str]:
        return list(self.Y.columns)

    @property
    def index(self) -> pd.Index:
        return self.Y.index

    def fit(self, model: str, train: np.ndarray) -> Predictor:
        options = {
            name: _rows_of(value, np.flatnonzero(train), len(train)) for name, value in self.by_row.items()
        }
        if model == "affine":
            options.pop("noise_sd", None)
        Y = with_signs(self.Y, self.censored)
        predictor = self.models[model](self.X[train], Y[train], **options)
        if not isinstance(predictor, Predictor) or set(predictor.outputs) != set(self.outputs):
            raise ModelError(f"fit(X, Y) must return a predictor of {listing(self.outputs)}.")
        return predictor

    def predict(
        self, model: Any, _: np.ndarray, test: np.ndarray, wild: np.ndarray
    ) -> tuple[Prediction, pd.DataFrame]:
        X = pd.concat([self.X, self.by_row.get("time")], axis=1)
        return model.predict(X[test]), self.Y.mask((self.censored != 0) | wild[:, None])[test]


def _rows_of(value: Any, positions: np.ndarray, rows: int) -> Any:
    """An option at some rows of its table, if it has a value for each, or holds such values by name."""
    if isinstance(value, Mapping):
        return {name: _rows_of(each, positions, rows) for name, each in value.items()}
    if np.shape(value)[:1] != (rows,):
        return value
    return (
        value.iloc[positions] if isinstance(value, pd.Series | pd.DataFrame) else np.asarray(value)[positions]
    )


def _fitters(
    glass_box: Any, models: Mapping[str, Fitter] | None, seed: int, options: dict[str, Any]
) -> Mapping[str, Fitter]:
    if models is not None:
        if glass_box is not None or options:
            raise ModelError("With models=, give the glass box and options to your own functions.")
        if not isinstance(models, Mapping) or not models or not all(map(callable, models.values())):
            raise ModelError("models must be a dict of functions fit(X, Y) by name, the baseline first.")
        return models
    if (glass_box is None) == ("priors" in options):
        raise ModelError("glass_box= and priors= go together. Give both, or neither to compare networks.")
    if glass_box is None:
        shared = {name: options[name] for name in ("positive", "robust", "units") if name in options}
        return {"affine": partial(fit_affine, **shared), "network": partial(fit_bnn, seed=seed, **options)}
    hybrid = partial(calibrate, glass_box, seed=seed, **options)
    gp = partial(fit_gp, seed=seed, **{name: options[name] for name in _GP_OPTIONS if name in options})
    return {"glass box": partial(hybrid, discrepancy=False), "GP": gp, "hybrid": hybrid}


def _scored(prediction: Prediction, Y: pd.DataFrame) -> pd.DataFrame:
    tables = {"observed": Y, "mean": prediction.mean, "std": prediction.std}
    # A fold may have no reading of some output, which a score would take for a mistake.
    filled = Y.where(Y.notna(), prediction.mean[Y.columns].to_numpy())
    tables |= {"cdf": prediction.cdf(filled), "crps": prediction.crps(filled)}
    columns = {name: table[Y.columns].to_numpy().ravel() for name, table in tables.items()}
    labels = {"row": Y.index.repeat(Y.shape[1]).to_flat_index(), "output": np.tile(Y.columns, len(Y))}
    return pd.DataFrame(labels | columns).dropna(subset="observed")


def _summary(predictions: pd.DataFrame, models: list[str], outputs: list[str], level: float) -> Validation:
    losses = predictions.assign(
        rmse=(predictions["mean"] - predictions["observed"]) ** 2,
        coverage=(predictions["cdf"] - 0.5).abs() <= level / 2,
    )
    if unscored := [output for output in outputs if output not in set(losses["output"])]:
        raise DataError(f"No held-out row has a value of {listing(unscored)}.")

    def scores_by(*keys: str) -> pd.DataFrame:
        means = losses.groupby(list(keys))[["rmse", "crps", "coverage"]].mean()
        return means.assign(rmse=np.sqrt(means["rmse"]))

    order = pd.MultiIndex.from_product([outputs, models], names=["output", "model"])
    scores, by_fold = scores_by("output", "model").reindex(order), scores_by("output", "model", "fold")
    helps, lines = {}, []
    for output in outputs:
        own = scores.loc[output]
        helps[output], comparison = _comparison(own, by_fold.loc[output], models[0], models[-1])
        rows = int((losses["output"] == output).sum()) // len(models)
        for model, coverage in own["coverage"].items():
            if coverage < level - 0.05 and bdtr(round(coverage * rows), rows, level) < 0.05:
                comparison.append(
                    f"{model!r} is over-confident: its {level:.0%} intervals cover {coverage:.0%}."
                )
        lines += [f"{output}: {line}" for line in comparison]
    table = predictions.set_index(["model", "output", "row"])[
        ["fold", "observed", "mean", "std", "cdf", "crps"]
    ]
    return Validation(
        scores, helps, "\n".join(lines), table.sort_index(level=[0, 1], sort_remaining=False), level
    )


def _comparison(scores: pd.DataFrame, by_fold: pd.DataFrame, first: str, last: str) -> tuple[bool, list[str]]:
    """Whether the `last` model helps, and that in words."""
    measures = ["rmse", "crps"]

    def change(model: str, reference: str) -> tuple[pd.Series, bool]:
        """The relative change in both measures, and whether `model` is clearly the better."""
        relative = (scores.loc[model, measures] / scores.loc[reference, measures] - 1).fillna(0.0)
        steps = by_fold.loc[model, measures] - by_fold.loc[reference, measures]
        clear = (relative <= -LEAST_CHANGE) & (-steps.mean() > steps.sem().fillna(0.0))
        return relative, bool(clear.any() and (relative < LEAST_CHANGE).all())

    if first == last:
        return False, []
    relative, helps = change(last, first)
    figures = f"RMSE {relative['rmse']:+.0%}, CRPS {relative['crps']:+.0%}"
    if helps:
        lines = [f"The learned part helps: {last!r} beats {first!r} ({figures})."]
    elif (relative <= -LEAST_CHANGE).all():
        lines = [
            f"The learned part adds nothing sure: {last!r} beats {first!r} in only some folds ({figures})."
        ]
    elif (relative >= LEAST_CHANGE).any() and (relative > -LEAST_CHANGE).all():
        extent = "" if change(first, last)[1] else ", though not in every fold"
        lines = [f"The learned part does harm: {last!r} is worse than {first!r}{extent} ({figures})."]
    else:
        lines = [f"The learned part adds nothing: {last!r} is no better than {first!r} ({figures})."]
    rivals = [model for model in scores.index[1:-1] if change(model, last)[1] and change(model, first)[1]]
    return helps, lines + [f"{model!r} does better than both." for model in rivals]
