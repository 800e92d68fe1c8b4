"""BoTorch's constrained qLogNEI, which knows the profit's formula and no physics."""

import time
import warnings
from functools import partial

import pandas as pd
import torch
from botorch.acquisition.logei import qLogNoisyExpectedImprovement, qLogProbabilityOfFeasibility
from botorch.acquisition.objective import GenericMCObjective
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy.special import ndtri

from models.williams_otto import LEVEL, STAGES


def fitted(problem, X, Y):
    case, x, y = problem.case, torch.tensor(X.to_numpy()), torch.tensor(Y.to_numpy())
    noise = torch.full_like(y, case.noise**2) if case.noise_is_known else None
    gp = SingleTaskGP(x, y, noise, input_transform=Normalize(x.shape[1], bounds=_bounds(problem)))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(gp.likelihood, gp))
    return gp


def next_run(problem, gp, X, Y):
    outputs = list(Y)

    def profit(samples, X):
        named = zip([*problem.case.bounds, *outputs], [*X.unbind(-1), *samples.unbind(-1)], strict=True)
        return problem.profit(**dict(named)) + 0 * samples[..., 0]

    # In standard deviations of the noise, since BoTorch smooths a limit over a fixed width.
    def excess(name, sign, bound, y):
        return sign * (y[..., outputs.index(name)] - bound) / problem.case.noise

    limits = [partial(excess, name, *limit) for name, limit in problem.limits.items()]
    options = {"sampler": SobolQMCNormalSampler(torch.Size([128])), "constraints": limits, "eta": 0.1}
    if problem.keeps_limits(Y).any():
        baseline, objective = torch.tensor(X.to_numpy()), GenericMCObjective(profit)
        acquisition = qLogNoisyExpectedImprovement(gp, baseline, objective=objective, **options)
    else:
        # With no feasible run there is nothing to improve on, and qLogNEI rarely finds one.
        acquisition = qLogProbabilityOfFeasibility(gp, objective=GenericMCObjective(profit), **options)
    point, _ = optimize_acqf(acquisition, _bounds(problem), q=1, num_restarts=5, raw_samples=256)
    return pd.DataFrame(point.numpy(), columns=X.columns)


def decision(problem, gp, outputs):
    """As with a hybrid model, the best expected profit that keeps each limit with the stated probability."""
    X, best = problem.grid(41), None
    for zoom in (0.15, 0.02, 0):
        with torch.no_grad():
            posterior = gp.posterior(torch.tensor(X.to_numpy())[:, None])
        mean, sd = (
            pd.DataFrame(part[:, 0].numpy(), columns=outputs)
            for part in (posterior.mean, posterior.variance.sqrt())
        )
        profit = problem.profit(**X, **mean)
        for name, (sign, bound) in problem.limits.items():
            profit = profit.where(sign * (mean[name] - bound) + ndtri(LEVEL) * sd[name] <= 0)
        if profit.isna().all():
            break
        best = X.loc[profit.idxmax()]
        X = best + zoom * (problem.grid(41) - best)
    return None if best is None else best.to_dict()


def campaign(problem, seed):
    """The decision at each stage, with the CPU seconds of the fit and acquisition that chose its last run."""
    torch.manual_seed(seed)
    (X, Y, measure), scores, seconds = problem.start(seed), [], None
    with warnings.catch_warnings(action="ignore"):
        for runs in range(STAGES[-1] + 1):
            start = time.process_time()
            gp = fitted(problem, X, Y)
            fitting = time.process_time() - start
            if runs in STAGES:
                scores.append({"runs": runs, "seconds": seconds, "decision": decision(problem, gp, list(Y))})
            if runs < STAGES[-1]:
                start = time.process_time()
                new = next_run(problem, gp, X, Y)
                seconds = fitting + time.process_time() - start
                X, Y = pd.concat([X, new], ignore_index=True), pd.concat([Y, measure(new)], ignore_index=True)
    return scores


def _bounds(problem):
    return torch.tensor(list(problem.case.bounds.values()), dtype=torch.double).T
