"""Gaussian processes whose hyperparameters are given: the stationary case of a `ResidualModel`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bhmopt.gp.covariance import JITTER, Hyperparameters, OutputRows
from bhmopt.gp.limits import check_rows
from bhmopt.gp.model import ResidualModel
from bhmopt.gp.whitening import output_slices
from bhmopt.storage import reader

#: The least noise, as a share of the kernel's variance. It keeps the covariance positive definite.
LEAST_NOISE = 1e-9


@reader("Process", last_version=2)
@dataclass(frozen=True, eq=False)
class GivenOutput:
    """One output's data and hyperparameters. There is one set of those, or one for each member."""

    kernel: str
    #: (rows, inputs)
    x: np.ndarray
    #: (rows,): how many replicates each row is the average of.
    counts: np.ndarray
    #: (members, rows)
    residuals: np.ndarray
    #: (sets, inputs), (sets,) and (sets,)
    length_scales: np.ndarray
    variance: np.ndarray
    noise_variance: np.ndarray
    prior_mean: float = 0.0
    #: The rows of its low rank, if it has one.
    support: np.ndarray | None = None

    @property
    def rows(self) -> OutputRows:
        noise = np.min(self.noise_variance / self.variance).item()
        return OutputRows(
            u=self.x,
            runs=np.zeros(len(self.x), dtype=int),
            shape=np.ones(len(self.x)),
            level=np.zeros(len(self.x)),
            counts=self.counts,
            shape_scale=None,
            origin=0.0,
            spread=1.0,
            jitter=max(LEAST_NOISE - noise, 0.0),
            margin=LEAST_NOISE * (noise < 100 * LEAST_NOISE),
        )


def given_model(names: Sequence[str], outputs: Sequence[GivenOutput]) -> ResidualModel:
    """The model of how the `outputs`, which share a kernel, depart from their prior means."""
    lengths = np.stack([output.length_scales for output in outputs], axis=1)
    sd = np.sqrt(np.column_stack([output.variance for output in outputs]))
    residuals = np.hstack([output.residuals - output.prior_mean for output in outputs])
    sets, count, inputs = lengths.shape
    hyperparameters = Hyperparameters(
        lengths=lengths,
        tilts=np.zeros((sets, count, 2, inputs)),
        amplitudes=sd[..., None] * [1, 0],
        mean_sd=np.zeros((sets, count)),
        run_share=np.zeros((sets, count)),
        run_sds=np.zeros((sets, count, 2)),
        noise_sd=np.sqrt(np.column_stack([output.noise_variance for output in outputs])),
        growth=np.zeros((sets, count)),
        drift_shares=np.zeros((sets, count, 2)),
        walk_sds=np.zeros((sets, count, 3)),
    )
    return ResidualModel(
        kernel=outputs[0].kernel,
        outputs=tuple(names),
        centre=np.zeros(inputs),
        spans=np.ones(inputs),
        hyperparameters=hyperparameters,
        rows=tuple(output.rows for output in outputs),
        residuals=residuals,
        sets=np.arange(len(residuals)) % sets,
        noise_correlation=None,
        conditions_jointly=False,
        reference=None,
        variance_limits=np.full(count, np.inf),
        supports=tuple(None if output.support is None else output.support[None] for output in outputs),
    )


def with_rows(model: ResidualModel, x: np.ndarray, residuals: np.ndarray) -> ResidualModel:
    """A given model of one member, given also those of the `residuals` (rows, outputs) that are not NaN."""
    outputs = []
    for j, (rows, part) in enumerate(zip(model.rows, output_slices(model.rows), strict=True)):
        seen = ~np.isnan(residuals[:, j])
        check_rows(len(rows.u) + seen.sum())
        h = model.hyperparameters[:, j]
        data = (
            np.vstack([rows.u, x[seen]]),
            np.r_[rows.counts, np.ones(seen.sum())],
            np.c_[model.residuals[:, part], residuals[None, seen, j]],
        )
        outputs.append(
            GivenOutput(str(model.kernel), *data, h.lengths, h.amplitudes[:, 0] ** 2, h.noise_sd**2)
        )
    whole = given_model(model.outputs, outputs)
    if all(support is None for support in model.supports):
        return whole
    return with_low_rank(whole, whole.rows[0].u)


def with_low_rank(model: ResidualModel, probes: np.ndarray) -> ResidualModel:
    """Without jitter, the kernel on a support that is still being chosen could be singular."""
    rows = tuple(replace(each, jitter=max(each.jitter, JITTER)) for each in model.rows)
    return replace(model, rows=rows).with_low_rank(probes)
