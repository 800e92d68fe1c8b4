"""Choose the next experiments."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.checks import real_number, whole_number
from bhmopt.errors import DataError, ModelError
from bhmopt.experiments.belief import require_learnable
from bhmopt.experiments.designs import Designs
from bhmopt.experiments.gain import KnowledgeGradient
from bhmopt.experiments.information import ParameterGoal, PredictionGoal, most_informative
from bhmopt.experiments.region import RunRegion
from bhmopt.predictors.base import Predictor

MAX_COUNT = 50


def suggest(
    model: Any,
    count: int = 1,
    *,
    goal: str | None = None,
    bounds: Mapping[str, Any] | None = None,
    candidates: Any = None,
    safe: float | None = None,
    region: Any = None,
    predictor: Predictor | None = None,
    seed: int | None = 0,
) -> pd.DataFrame:
    """Choose the experiments that most improve a decision, or a predictor as a whole.

    Args:
        model: A Pyomo model with a `bo.UncertainBlock`, which need not be solved and is left as it is. Or a
            predictor, such as `bo.calibrate` gives.
        count: How many experiments. Each is chosen with the others in mind.
        goal: For a predictor, `"prediction"` (the default) or `"parameters"`. For a model, `"decision"`.
        bounds: Where experiments may go. For any of the predictor's inputs: `(low, high)`, one value, a set
            of values, or a list of levels. The others keep their range in the Pyomo model or, for a
            predictor, that of its `input_bounds` or its data. Inputs that a model's constraints tie together
            keep those constraints.
        candidates: A table of the only experiments that can be run. Each row is chosen at most once.
        safe: For a Pyomo model, the least probability with which each experiment keeps all of the model's
            limits, such as 0.95. By default experiments may break them.
        region: For `goal="prediction"`, where the predictions are needed, in the form of `bounds` or as a
            table of inputs. By default, wherever experiments may go.
        predictor: The one that the experiments are for, if the Pyomo model has several.
        seed: The same seed gives the same result.

    Returns:
        A row for each experiment, and a column for each of the predictor's inputs. Its
        `attrs["expected_gain"]` is the expected improvement of the objective from all rows, in the
        objective's units, and is infinite while no decision keeps the limits. For `"prediction"` it is the
        share of the variance that they remove, and for `"parameters"` the information in nats.
        `attrs["cumulative_gains"]` gives the same for the first row, the first two, and so on.

    Raises:
        SolveError: If no experiment is as safe as `safe` asks.
    """
    count = whole_number(count, "count", least=1, most=MAX_COUNT)
    rng = np.random.default_rng(None if seed is None else whole_number(seed, "seed", least=0))
    if isinstance(model, Predictor):
        if goal not in (None, "prediction", "parameters"):
            raise ModelError(
                f'For a predictor, goal is "prediction" or "parameters", not {goal!r}. For a decision, give '
                "suggest the Pyomo model."
            )
        _refuse("a Pyomo model", safe=safe, predictor=predictor)
        if goal == "parameters":
            _refuse('goal="prediction"', region=region)
        whole, fixed = model.unwrapped()
        require_learnable(whole)
        default = _known_ranges(whole) | {name: (value, value) for name, value in fixed.items()}
        allowed = _enough(RunRegion.of(whole.signature, default, bounds, candidates), count)
        with np.errstate(all="ignore"):
            if goal == "parameters":
                x, gains = most_informative(ParameterGoal(whole), allowed, count, rng)
            else:
                wanted = allowed if region is None else _wanted(whole, default, region)
                x, gains = most_informative(PredictionGoal(whole, wanted, rng), allowed, count, rng)
    elif hasattr(model, "block_data_objects"):
        if goal not in (None, "decision"):
            raise ModelError(
                f'For a model, goal is "decision", not {goal!r}. For "prediction" or "parameters", give '
                "suggest the predictor."
            )
        _refuse("a predictor", region=region)
        safe = None if safe is None else real_number(safe, "safe, a probability,", least=0.5, most=0.999)
        with np.errstate(all="ignore"):
            search = KnowledgeGradient(Designs(model, predictor, rng), bounds, candidates, safe, rng)
            _enough(search.region, count)
            (x, gains), allowed = search.best_runs(count), search.region
    else:
        raise ModelError(
            f"suggest needs a Pyomo model, or a predictor, as from bo.calibrate, not {type(model).__name__}."
        )
    runs = allowed.frame(x)
    runs.attrs = {"expected_gain": gains[-1], "cumulative_gains": tuple(gains)}
    return runs


def _refuse(needed: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise ModelError(f"{name}= applies only when suggest is given {needed}.")


def _enough(region: RunRegion, count: int) -> RunRegion:
    if region.table is not None and len(region.table) < count:
        raise DataError(
            f"count is {count}, and there are only {len(region.table)} candidates. List a row twice if it "
            "may be run twice."
        )
    return region


def _known_ranges(predictor: Predictor) -> dict[str, Any]:
    levels = {name: np.arange(len(labels), dtype=float) for name, labels in predictor.signature.categories}
    return predictor.input_ranges | levels


def _wanted(predictor: Predictor, default: Mapping[str, Any], region: Any) -> RunRegion:
    bounds, table = (None, region) if isinstance(region, pd.DataFrame) else (region, None)
    return RunRegion.of(predictor.signature, default, bounds, table, "region")
