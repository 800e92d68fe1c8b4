"""Gradient descent in PyTorch, on standardised arrays. The only module that imports torch.

All members train as one batch of matrices. Randomness comes from private generators.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch.optim.adam import adam
from tqdm.auto import trange

from bhmopt.errors import FitError
from bhmopt.networks.last_layer import unseen_directions
from bhmopt.networks.layers import HiddenLayers

ACTIVATIONS: dict[str, Callable[..., torch.Tensor]] = {"tanh": torch.tanh, "elu": torch.nn.functional.elu}
_PEAK_RATE = 0.02  # high, since a run is short; the warm-up keeps it stable
_VARIATIONAL_RATE = 0.002  # a tenth, since these weights start trained
_ELBO_SAMPLES = 4  # two antithetic pairs, which cancel the gradient's first-order noise


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int

    @classmethod
    def of(cls, rows: int, epochs: int | None, batch_size: int | None) -> "Schedule":
        """Unless `epochs` is given, the effort grows with the square root of the rows, within bounds."""
        batch_size = min(batch_size or 0, rows) or int(np.clip(1.5 * math.sqrt(rows), 32, 512))
        if epochs is None:
            return cls(int(np.clip(40 * math.sqrt(rows), 1200, 6000)), batch_size)
        return cls(math.ceil(epochs * 0.8 * rows / batch_size), batch_size)


@dataclass(frozen=True)
class ScaleMixture:
    """The prior p(w) = fraction · N(0, wide²) + (1 − fraction) · N(0, narrow²) on each weight."""

    fraction: float
    wide: float
    narrow: float

    def log_density(self, w: torch.Tensor) -> torch.Tensor:
        """log p(w), less the constant ½ log 2π."""
        parts = [
            math.log(fraction / std) - (w / std).square() / 2
            for fraction, std in ((self.fraction, self.wide), (1 - self.fraction, self.narrow))
            if fraction > 0
        ]
        return torch.stack(parts).logsumexp(dim=0)


@torch.inference_mode(False)
def train_members(
    z: np.ndarray,
    targets: np.ndarray,
    rows: Sequence[np.ndarray],
    *,
    members: int,
    widths: Sequence[int],
    activation: str,
    schedule: Schedule,
    rng: np.random.Generator,
    checkpoints: int = 1,
) -> Iterator[list[np.ndarray]]:
    """Train `members` plain networks on each fold's `rows` and `targets` (folds, rows, outputs).

    The loss is Σ log(mean squared error) over outputs: a Gaussian likelihood whose noise is profiled out.
    Yields the layers after …, ¼, ½ and all of the steps, each as (folds · members, from + 1, to) with the
    biases in the last row.
    """
    count = len(rows) * members
    sizes = [z.shape[1], *widths, targets.shape[-1]]
    # Biases as spread as the inputs put the units' bends all over the data.
    starts = [
        np.concatenate([rng.normal(0, a**-0.5, (count, a, b)), rng.normal(0, 0.5, (count, 1, b))], axis=1)
        for a, b in pairwise(sizes)
    ]
    starts[-1] *= 0.1
    if widths:
        # Some first units start sharp, or fine detail would take far longer to learn.
        starts[0] *= np.geomspace(0.5, max(6 / sizes[0], 1), widths[0])
    layers = [_tensor(start).requires_grad_() for start in starts]
    table = _tensor(np.concatenate([np.c_[z[r], t[r]] for r, t in zip(rows, targets, strict=True)]))
    lengths = np.repeat([len(r) for r in rows], members)[:, None]
    firsts = np.repeat(np.cumsum([0, *map(len, rows[:-1])]), members)[:, None]

    def loss() -> torch.Tensor:
        picks = firsts + (rng.random((count, schedule.batch_size)) * lengths).astype(int)
        batch = table[torch.from_numpy(picks)]
        errors = _forward(batch[..., : sizes[0]], layers, activation) - batch[..., sizes[0] :]
        return (errors.square().mean(dim=1) + 1e-10).log().sum()

    stops = {max(schedule.steps >> halvings, 1) for halvings in range(checkpoints)}
    # Where the inputs never move, the first weights keep their random starts, which would add only noise.
    unseen = unseen_directions(z)
    for step in _descend(loss, layers, schedule.steps, _PEAK_RATE):
        if step in stops:
            arrays = _arrays(layers)
            arrays[0][:, :-1] -= unseen @ unseen.T @ arrays[0][:, :-1]
            yield arrays


@torch.inference_mode(False)
def train_variational(
    z: np.ndarray,
    y: np.ndarray,
    start: Sequence[np.ndarray],
    *,
    variational: Sequence[int],
    prior: ScaleMixture,
    likelihood_std: np.ndarray | None,
    activation: str,
    schedule: Schedule,
    rng: np.random.Generator,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each layer's μ and σ, from the plain network `start`; σ is zero outside the `variational` layers.

    Minimises the Monte Carlo average of log q(w) − log p(w) − log p(data | w), with w = μ + σ ⊙ ε.
    The likelihood is Gaussian, and its standard deviation is learned unless given.
    """
    inputs, observed = _tensor(z), _tensor(y)
    means = [_tensor(layer).requires_grad_() for layer in start]
    with torch.no_grad():
        misfit = (_forward(inputs[None], means, activation)[0] - observed).square().mean(dim=0).sqrt()
    std = misfit + 1e-6 if likelihood_std is None else _tensor(likelihood_std)

    # Spreads are learned as exp(10ρ) times a first guess, since they have further to travel than weights.
    guess = min(float(std.min()) / math.sqrt(len(z)), prior.wide)
    spreads = {k: torch.zeros_like(means[k], requires_grad=True) for k in variational}
    noise = torch.zeros_like(std, requires_grad=True)

    def loss() -> torch.Tensor:
        layers = [mean.expand(_ELBO_SAMPLES, -1, -1) for mean in means]
        divergence = _tensor(0.0)
        for k, rho in spreads.items():
            shock = _tensor(rng.standard_normal((_ELBO_SAMPLES // 2, *rho.shape[1:])))
            shock = torch.cat([shock, -shock])
            layers[k] = means[k] + guess * (10 * rho).exp() * shock
            divergence = divergence + (-10 * rho - shock.square() / 2 - prior.log_density(layers[k])).sum()
        picks = torch.from_numpy(rng.integers(len(z), size=schedule.batch_size))
        errors = _forward(inputs[picks].expand(_ELBO_SAMPLES, -1, -1), layers, activation) - observed[picks]
        scale = std * (10 * noise).exp()
        misfit = ((errors / scale).square() / 2 + scale.log()).mean(dim=1).sum()
        return (divergence / len(z) + misfit) / _ELBO_SAMPLES

    learned = [*means, *spreads.values(), *([noise] if likelihood_std is None else [])]
    for _ in _descend(loss, learned, schedule.steps, _VARIATIONAL_RATE):
        pass
    stds = [guess * (10 * spreads[k]).exp() if k in spreads else 0 * mean for k, mean in enumerate(means)]
    return _arrays(means), _arrays(stds)


def hidden_layers(layers: Sequence[np.ndarray], activation: str) -> HiddenLayers:
    """All but the last of the trained `layers`."""
    weights = tuple(layer[:, :-1].copy() for layer in layers[:-1])
    return HiddenLayers(weights, tuple(layer[:, -1:].copy() for layer in layers[:-1]), activation)


def _forward(h: torch.Tensor, layers: Sequence[torch.Tensor], activation: str) -> torch.Tensor:
    for depth, layer in enumerate(layers):
        weight, bias = layer.split([layer.shape[1] - 1, 1], dim=1)
        h = torch.baddbmm(bias, ACTIVATIONS[activation](h) if depth else h, weight)
    return h


def _descend(
    loss: Callable[[], torch.Tensor], parameters: list[torch.Tensor], steps: int, peak_rate: float
) -> Iterator[int]:
    """Adam, with a rate that rises for a tenth of the steps and then falls to zero. Yields each step."""
    # The functional form, because the optimiser classes take over a second to import the compiler.
    first, second = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
    counts = [_tensor(0.0) for _ in parameters]
    for step in trange(1, steps + 1, desc="Training", disable=None, leave=False):
        rate = peak_rate * min(10 * step, (steps + 1 - step) / 0.9) / steps
        with torch.enable_grad():
            gradients = [g.contiguous() for g in torch.autograd.grad(loss(), parameters)]
        with torch.no_grad():
            adam(
                *(parameters, gradients, first, second, [], counts),
                lr=rate,
                beta1=0.9,
                beta2=0.99,
                eps=1e-8,
                weight_decay=0.0,
                fused=True,
                amsgrad=False,
                maximize=False,
            )
        yield step


def _tensor(values: np.ndarray | float) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _arrays(tensors: Sequence[torch.Tensor]) -> list[np.ndarray]:
    arrays = [tensor.detach().double().numpy() for tensor in tensors]
    if not all(np.isfinite(array).all() for array in arrays):
        raise FitError("Training diverged. Look for wild values in X and Y, or try another seed.")
    return arrays
