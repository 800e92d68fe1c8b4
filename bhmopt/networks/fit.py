"""Tables → a Bayesian neural network, or the affine fit that it has to beat."""

from collections.abc import Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

from bhmopt.checks import one_of, whole_number
from bhmopt.data.dataset import Dataset, carried_time
from bhmopt.errors import FitError, LimitError, ModelError
from bhmopt.networks.network import Network
from bhmopt.networks.training.assembly import assemble
from bhmopt.networks.training.data import TrainingData

MAX_WEIGHTS = 2_000_000  # beyond this, training on a CPU takes many minutes
MAX_LAST_WIDTH = 256  # the last layer's variance has width² terms in a Pyomo block


def fit_bnn(
    X: Any,
    Y: Any,
    *,
    runs: Any = None,
    time: Any = None,
    method: str = "ensemble",
    hidden: Sequence[int] | None = None,
    members: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    variational_layers: Sequence[int] | None = None,
    prior: tuple[float, float, float] | None = None,
    noise_sd: float | Mapping[str, float] | None = None,
    positive: bool | str | Sequence[str] = False,
    robust: bool = True,
    units: Mapping[str, Any] | None = None,
    seed: int | None = 0,
) -> Network:
    """Learn `Y` from `X` with a Bayesian neural network. The order of the rows does not matter.

    `time` and `runs` each name a column of `X`, which is then no input, or hold a value for each row. With
    `time` the rows are a log, which counts for its operating points and not its rows. An index of dates, and
    a table from `System.mismatch`, bring their own. With `runs`, intervals describe a new run. Text columns
    are categorical inputs. Wild rows are left out, and listed in `suspect_rows`, unless `robust=False`.

    `method="ensemble"` trains `members` (5) tanh networks with `hidden` units (32, 16; more above four
    outputs), each with an exact Bayesian last layer. A noise term, which may vary with the inputs, is
    calibrated on held-out rows. An output on which the networks do not clearly beat an affine fit there falls
    back to that fit, and is listed in `affine_outputs`. Up to a fifth of the rows are reserved for a
    controller's `risk=`, and are not learned.

    `method="variational"` is that of Bao et al.: a plain ELU network with `hidden` (32, 32, 32) units hands
    its weights to one whose `variational_layers` (by position; the last, -1) have independent Gaussian
    weights, which maximises the ELBO. Their `prior` (π, σ₁, σ₂) = (0.5, 1.5, 0.1) is π N(0, σ₁²) + (1 − π)
    N(0, σ₂²), on standardised data. The likelihood's `noise_sd` is learned unless given. Variational hidden
    layers are sampled `members` (20) times. It never falls back, and is over-confident away from the data.

    `epochs` and `batch_size` are chosen from the number of rows unless given. `positive` outputs are learned
    as logarithms, and `units` gives columns their Pyomo units, as in `bo.calibrate`.

    Training needs PyTorch, from `pip install ".[torch]"`. Using, saving and loading the network do not.
    """
    if find_spec("torch") is None:
        raise FitError(
            "fit_bnn trains with PyTorch, which is not installed. In your clone of bhmopt, run "
            'pip install ".[torch]". fit_affine and fit_gp work without it.'
        )
    one_of(method, "method", ("ensemble", "variational"))
    ensemble = method == "ensemble"
    if ensemble and not (variational_layers is None and prior is None and noise_sd is None):
        raise ModelError("variational_layers, prior and noise_sd belong to method='variational'.")
    rows = _ordered_rows(X, Y, runs, time)
    if hidden is None:
        last = int(np.clip(4 * rows.y.shape[1], 16, 64))
        hidden = (2 * last, last) if ensemble else (32, 32, 32)
    if np.ndim(hidden) != 1 or (ensemble and len(hidden) == 0):
        raise ModelError(f"hidden must list the units of each layer, such as (32, 16), not {hidden!r}.")
    if members is None:
        members = 5 if ensemble else 20
    counts = [("members", members), ("epochs", epochs), ("batch_size", batch_size)]
    for name, count in [*counts, *(("Each entry of hidden", units) for units in hidden)]:
        if count is not None:
            whole_number(count, name, least=1)

    _check_size([rows.x.shape[1], *hidden, rows.y.shape[1]], members)
    rng = np.random.default_rng(seed)
    options: dict[str, Any] = {"widths": tuple(hidden), "members": members, "epochs": epochs}
    options |= {"batch_size": batch_size, "rng": rng}
    if ensemble:
        from bhmopt.networks.training.ensemble import fit_ensemble

        fit = partial(fit_ensemble, **options)
    else:
        from bhmopt.networks.training.variational import fit_variational

        fit = partial(fit_variational, layers=variational_layers, prior=prior, noise_sd=noise_sd, **options)
    network = assemble(rows, positive, robust, units, fit, rng)
    # Pyomo's `value` follows every path through nested layers, which takes minutes from three layers on.
    return network.with_formulation("full" if len(hidden) > 2 else "reduced")


def fit_affine(
    X: Any,
    Y: Any,
    *,
    runs: Any = None,
    time: Any = None,
    positive: bool | str | Sequence[str] = False,
    robust: bool = True,
    units: Mapping[str, Any] | None = None,
) -> Network:
    """Least squares on the inputs and a constant, with the options and the noise term of `fit_bnn`.

    This is the baseline that a network has to beat. It reserves no rows, and does not need torch.
    """

    def fit(data: TrainingData) -> Network:
        affine = data.affine_fit(data.blocks())
        return data.network("affine", affine, affine=affine)

    return assemble(_ordered_rows(X, Y, runs, time), positive, robust, units, fit)


def _ordered_rows(X: Any, Y: Any, runs: Any, time: Any) -> Dataset:
    if time is None:
        time, runs = carried_time(X, runs)
    return Dataset.of(X, Y, runs=runs, time=time).in_fixed_order()


def _check_size(sizes: list[int], members: int) -> None:
    weights = members * int(np.dot(sizes[:-1], sizes[1:]))
    if weights > MAX_WEIGHTS or sizes[-2] > MAX_LAST_WIDTH:
        raise LimitError(
            f"These networks have {weights:,} weights, and {sizes[-2]} units before the last layer. "
            f"The limits are {MAX_WEIGHTS:,} and {MAX_LAST_WIDTH}. Use fewer members or narrower layers."
        )
