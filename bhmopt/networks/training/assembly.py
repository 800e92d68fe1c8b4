"""From a user's rows to a finished network: wild rows out, some rows reserved, and the findings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.checks import one_of
from bhmopt.data.cells import logger_codes
from bhmopt.data.dataset import Dataset
from bhmopt.data.tables import positive_outputs, standardised
from bhmopt.data.wild import Verdict
from bhmopt.errors import DataError
from bhmopt.networks.holdout import BLOCK_MEMORIES, BLOCKS
from bhmopt.networks.network import Network
from bhmopt.networks.screening import faulty_inputs, model_verdict, pilot_verdict
from bhmopt.networks.training.autocorrelation import input_memory
from bhmopt.networks.training.data import TrainingData
from bhmopt.networks.training.excitation import unexplored_directions
from bhmopt.networks.training.neighbourhoods import neighbourhoods
from bhmopt.networks.update import RecentRows
from bhmopt.predictors.signature import Signature

# A large table can spare a fifth of its rows. One of 150 rows spares a tenth, which costs it about 3% in
# error, and so does a log of 50 operating points.
_RESERVED_SHARE = 0.2
_HALF_SHARE_ROWS = 150
_FULL_SHARE_POINTS = 100
_REFIT_VARIANCE = 0.1  # wild rows that add less to the errors' variance are not worth a second fit
_SLOW = 4.0  # rows of memory, which independent inputs do not show by chance


def assemble(
    rows: Dataset,
    positive: bool | str | Sequence[str],
    robust: bool,
    units: Mapping[str, Any] | None,
    fit: Callable[[TrainingData], Network],
    rng: np.random.Generator | None = None,
) -> Network:
    """`fit` the sound rows. With `rng`, some are reserved for conformal scores, and never seen by `fit`."""
    one_of(robust, "robust", (True, False))
    named = pd.Series(rows.x.index.to_flat_index(), rows.positions).sort_index()
    if robust:
        codes = np.apply_along_axis(logger_codes, 0, np.c_[rows.x, rows.y])
        rows = rows.take(np.flatnonzero(~codes.any(axis=1)))
    logged = positive_outputs(positive, rows.y)
    signature_of = partial(
        Signature.of, outputs=list(rows.y), log_outputs=logged, units=units, levels=rows.levels
    )
    signature = signature_of(rows.x)
    _check_rows(len(named), len(rows.x), len(signature.indicator_columns))
    if robust:
        rows = rows.take(
            ~faulty_inputs(signature.with_indicators(rows.x.to_numpy()), signature.linked(rows.y))
        )
    inputs = rows.x.to_numpy()
    x = signature.with_indicators(inputs)
    y = signature.linked(rows.y)
    verdict = pilot_verdict(x, y, y, rows.run, rows.time) if robust else Verdict.all_sound(y.shape)
    wild = np.asarray(verdict.wild.any(axis=1))
    z = standardised(x, ~wild)[0]
    reserved = np.zeros(len(x), dtype=bool) if rng is None else _reserved(z[~wild], rows, rng)

    def fitted(used: np.ndarray) -> tuple[Network, np.ndarray, np.ndarray]:
        """The network, and every row's score and standard deviation, held out wherever possible."""
        network = fit(TrainingData.of(signature, x[used], y[used], rows.run[used], rows.time is not None))
        mean, std = network.linked_moments(inputs)
        scores = (y - mean) / std
        if len(network.held_out_scores) == used.sum():
            scores[used] = network.held_out_scores
        return network, scores, std

    network, scores, std = fitted(~wild & ~reserved)
    if robust:
        # The model may see finer detail than the pilot. An affine one may also see less, so it clears no row.
        finer = model_verdict(z, y, scores, std, rows.run, rows.time)
        verdict = finer if network.hidden.widths else Verdict(*map(np.maximum, verdict, finer))
        revised = np.asarray(verdict.wild.any(axis=1))
        if _worth_refitting(wild[~reserved], revised[~reserved], scores[~reserved]):
            wild = revised
            network, scores, std = fitted(~wild & ~reserved)
        wild = np.where(reserved, revised, wild)

    used = ~wild & ~reserved
    # An affine fit chooses nothing by its held-out rows, so their scores serve as they are.
    scored = reserved if rng is not None else np.ones(len(x), dtype=bool)
    conformal = network.measured_scores(inputs[scored], scores[scored])
    if (reserved & ~wild).any() and (
        rows.run.any() or (rows.time is None and neighbourhoods(z[used]) is not None)
    ):
        # Reserved rows come from runs or neighbourhoods that the network knows, and may flatter it.
        ratio = (network.held_out_scores**2).mean(axis=0) / (scores[reserved & ~wild] ** 2).mean(axis=0)
        conformal = conformal * np.sqrt(np.fmax(ratio, 1))

    held_out = network.held_out_scores
    given = np.argsort(rows.positions[used])
    if rows.time is None and len(held_out) == used.sum():
        held_out = held_out[given]
    notes = () if rows.sequential else _undeclared_log(x[used][given], y[used][given])
    if len(rows.labels) == 1:
        notes += ("One run cannot show how runs differ, so the intervals describe that run alone.",)
    recent = RecentRows(inputs, y, scores, wild, rows.x.index)
    network, doubted = network.doubting(recent, verdict)
    return replace(
        network,
        signature=signature_of(rows.x[~wild]),
        held_out_scores=held_out,
        reserved_scores=conformal,
        suspects=pd.Index(named.drop(rows.positions[~wild])),
        recent=recent.take(doubted) if doubted.any() else None,
        unexplored=unexplored_directions(network.standardised(inputs[used]), signature),
        notes=notes,
        robust=bool(robust),
    )


def _check_rows(rows: int, without_codes: int, inputs: int) -> None:
    # Four fifths of the rows must leave an affine fit a degree of freedom.
    least = max(6, (5 * (inputs + 2) + 3) // 4)
    if rows < least or without_codes < inputs + 3:
        raise DataError(
            f"With {inputs} inputs it takes at least {least} rows to fit and check even an affine "
            f"model, but there are {without_codes}. Gather more, or use a physics model with bo.calibrate."
        )


def _reserved(z: np.ndarray, rows: Dataset, rng: np.random.Generator) -> np.ndarray:
    """Rows at random or, from a log, stretches of time that are long enough not to be given away."""
    total = len(rows.x)
    slowness = 1.0 if rows.time is None else input_memory(z)
    share = _RESERVED_SHARE * total / (total + _HALF_SHARE_ROWS)
    count = int(total * share * (min(total / slowness / _FULL_SHARE_POINTS, 1) if slowness > 1 else 1))
    if rows.time is None:
        # The inputs join the seed, or the default seed would reserve the same ranks of every table.
        seed = [int(rng.integers(2**32)), int(10 * np.sum(z**4))]
        return np.random.default_rng(seed).permutation(total) < count
    stretches = int(np.clip(count / (BLOCK_MEMORIES * slowness), 1, BLOCKS))
    phase = (np.arange(total) + 0.5) * stretches / total % 1
    return np.argsort(np.argsort(np.abs(phase - 0.5))) < count


def _worth_refitting(before: np.ndarray, after: np.ndarray, scores: np.ndarray) -> bool:
    missed, sound = ((scores[rows] ** 2).sum(axis=0) for rows in (after & ~before, ~after))
    return bool((missed > _REFIT_VARIANCE * sound).any() or (before & ~after).any())


def _undeclared_log(x: np.ndarray, y: np.ndarray) -> tuple[str, ...]:
    """The finding for rows that move slowly in the order given, and are not just sorted."""
    steps = np.diff(np.c_[x, y], axis=0)
    is_sorted = ((steps > 0).any(axis=0) != (steps < 0).any(axis=0)).any()
    if is_sorted or input_memory(standardised(x)[0]) < _SLOW:
        return ()
    return (
        "The inputs move slowly from row to row, as in a log, but the rows' order was not used. If they are "
        "a log, pass time=, so that errors that last over time are allowed for.",
    )
