"""Whether a stated probability was delivered, as far as a study of its size can tell."""

import numpy as np


def least_share(shares, level):
    """Two standard errors below `level`, but never so low as to allow twice the stated misses."""
    error = np.std(shares, ddof=1) / np.sqrt(len(shares))
    return level - min(2 * error, 1 - level)


def assert_delivers(shares, level):
    """`shares` has one entry for each independent data set, or NaN where it says nothing."""
    shares = np.asarray(shares, dtype=float)
    shares = shares[~np.isnan(shares)]
    mean, least = shares.mean(), least_share(shares, level)
    assert mean >= least, f"{mean:.1%} of a stated {level:.0%} in {len(shares)} data sets, below {least:.1%}"
