"""A prior is read as the distribution that it is, or refused by name."""

import numpy as np
import pytest
import scipy.stats as st

import bhmopt as bo
from bhmopt.inference.priors import read_prior
from bhmopt.inference.pymc_library import pm


def child_in_a_model():
    with pm.Model():
        return pm.Normal("k", 0, pm.HalfNormal("spread"))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (lambda: pm.Normal.dist(pm.Normal.dist(0, 3), 0.5), "another random variable"),
        (lambda: pm.Uniform.dist(0, 2 * pm.Exponential.dist(1)), "another random variable"),
        (lambda: pm.TruncatedNormal.dist(pm.Normal.dist(), 1, lower=0), "another random variable"),
        (child_in_a_model, "another random variable"),
        (lambda: pm.Censored.dist(pm.Normal.dist(), lower=0, upper=None), "exactly 0"),
        (lambda: pm.Censored.dist(pm.Normal.dist(), lower=None, upper=3), "exactly 3"),
        (lambda: pm.HurdleGamma.dist(0.7, alpha=2, beta=1), "exactly 0"),
        (lambda: pm.DiracDelta.dist(2.0), "exactly 2"),
        (lambda: st.Binomial(n=10, p=0.4), "continuous"),
        (lambda: st.poisson(3), "continuous"),
    ],
)
def test_a_prior_with_no_density_of_its_own_is_refused(given, words):
    with pytest.raises(bo.ModelError, match=f"'k'.*{words}"):
        read_prior("k", given())


@pytest.mark.parametrize(
    ("given", "cdf"),
    [
        (lambda: st.Normal(mu=1, sigma=2), st.norm(1, 2).cdf),
        (lambda: pm.Beta.dist(0.1, 0.1), st.beta(0.1, 0.1).cdf),
        (lambda: pm.Truncated.dist(pm.Laplace.dist(0, 1), lower=0), st.expon.cdf),
        (
            lambda: pm.NormalMixture.dist([0.3, 0.7], mu=[-2, 1], sigma=[1, 1]),
            lambda k: 0.3 * st.norm.cdf(k + 2) + 0.7 * st.norm.cdf(k - 1),
        ),
    ],
)
def test_poles_mixtures_and_truncation_are_not_taken_for_those(given, cdf):
    prior = read_prior("k", given())
    assert cdf(prior.value(np.array([-1.0, 0.0, 1.0]))[0][1]) == pytest.approx(0.5, abs=0.02)
