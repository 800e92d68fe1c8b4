"""The envelope of sampled trajectories (Lemma 1 of Bao et al.)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bhmopt.checks import finite_vector, whole_number
from bhmopt.control.features import Features, record_depth, roll_out
from bhmopt.data.columns import named_table
from bhmopt.data.tables import numeric_table
from bhmopt.display import Report
from bhmopt.dynamics.system import System
from bhmopt.errors import DataError, LimitError, ModelError, listing
from bhmopt.predictors.base import Predictor

MAX_ENTRIES = 100_000_000
_MEMBERS_A_STEP = 10  # each costs a call, and they are drawn anew at every step


@dataclass(frozen=True, repr=False, eq=False)
class Envelope(Report):
    """The least and greatest sampled value of each state: a row for the start, and one after each input."""

    lower: pd.DataFrame
    upper: pd.DataFrame
    samples: int

    def coverage(self, log: Any) -> pd.Series:
        """For each state in `log`, the share of its rows that lie inside. Row 0, the start, is left out.

        If the predictor is right, each row lies inside with probability (samples − 1) / (samples + 1).
        """
        states = [name for name in named_table(log, "log") if name in self.lower]
        if not states:
            raise DataError(f"log has none of the states {listing(self.lower)}.")
        values = numeric_table(log, "log", columns=states).to_numpy()
        if not 2 <= len(values) <= len(self.lower):
            raise DataError(f"log has {len(values)} rows, but the envelope has {len(self.lower)}.")
        lower, upper = (side[states].to_numpy()[: len(values)] for side in (self.lower, self.upper))
        return pd.Series(((lower <= values) & (values <= upper))[1:].mean(axis=0), states, name="coverage")

    def _report(self) -> list[str | pd.DataFrame]:
        table = pd.concat({"lower": self.lower, "upper": self.upper}, axis=1)
        return [f"Envelope of {self.samples} trajectories", table]


def trajectory_envelope(
    system: System,
    predictor: Predictor,
    start: Mapping[str, float],
    inputs: Any,
    *,
    samples: int = 200,
    noise: bool = True,
    seed: int = 0,
) -> Envelope:
    """Run `samples` trajectories from `start` under the table `inputs`, drawing the mismatch anew each step.

    `inputs` has a row a step, and may also give parameters. `noise=False` draws only the model's uncertainty.
    """
    whole_number(samples, "samples", least=2)
    state = finite_vector(start, list(system.states), "start")
    table = numeric_table(inputs, "inputs", columns=[*system.inputs, *system.logged_parameters(inputs)])
    if (entries := samples * len(table) * len(system.names)) > MAX_ENTRIES:
        raise LimitError(
            f"{samples:,} trajectories of {len(table):,} steps hold {entries:,} numbers, over the limit of "
            f"{MAX_ENTRIES:,}. Take fewer samples or a shorter log."
        )
    _, moves, parameters = np.hsplit(system.values(table), [len(state), system.input_columns.stop])
    features, matrix = Features.of(system, predictor.inputs), system.mismatch_matrix(predictor.outputs)
    rng = np.random.default_rng(seed)

    def disturb(record: np.ndarray) -> np.ndarray:
        return _draw(predictor, features.latest(record), noise, rng) @ matrix.T

    past = np.tile(np.concatenate([state, moves[0], parameters[0]]), (record_depth(system, features), 1))
    paths = roll_out(
        system, past, state, np.broadcast_to(moves, (samples, *moves.shape)), parameters, disturb
    )
    if not (finite := np.isfinite(paths).all(axis=(0, 2))).all():
        raise ModelError(f"A sampled trajectory has no finite value at step {finite.argmin()}.")
    lower = pd.DataFrame(paths.min(axis=0), columns=list(system.states))
    upper = pd.DataFrame(paths.max(axis=0), columns=list(system.states))
    return Envelope(lower, upper, samples)


def _draw(predictor: Predictor, x: np.ndarray, noise: bool, rng: np.random.Generator) -> np.ndarray:
    """One draw of the outputs at each row of `x`. Rows share members, since each member costs a call."""
    draws = np.empty((len(x), len(predictor.outputs)))
    for rows in np.array_split(rng.permutation(len(x)), min(len(x), _MEMBERS_A_STEP)):
        gaussians = predictor.gaussians(x[rows], rng.choice(len(predictor.weights), 1, p=predictor.weights))
        variances, axes = np.linalg.eigh(np.nan_to_num(gaussians.covariance(noise)[0]))
        shocks = np.sqrt(variances.clip(0)) * rng.standard_normal(gaussians.mean[0].shape)
        draws[rows] = gaussians.mean[0] + (axes @ shocks[..., None])[..., 0]
    return np.where(predictor.signature.logarithmic, np.exp(draws), draws)
