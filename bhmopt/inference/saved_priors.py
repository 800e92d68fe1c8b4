"""Options and priors as the plain data that a file can hold."""

from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

from bhmopt.errors import DataError

#: SciPy's newer distribution classes, with the names of their arguments.
_CLASSES = {"Normal": ("mu", "sigma"), "Uniform": ("a", "b")}


def plain(value: Any) -> Any:
    """A copy of `value` made of numbers, text, tuples and dicts. Raises TypeError if there is none."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, Mapping | pd.Series):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, Collection):
        return tuple(map(plain, value))
    raise TypeError(f"{type(value).__name__} is not plain data")


def plain_prior(prior: Any) -> Any:
    """`(low, high)`, or a SciPy distribution's name and arguments. Raises TypeError for any other prior."""
    if isinstance(prior, tuple | list | np.ndarray):
        return plain(prior)
    for name, arguments in _CLASSES.items():
        if isinstance(prior, getattr(scipy.stats, name)):
            return plain({"name": name, "args": (), "kwds": {key: getattr(prior, key) for key in arguments}})
    family: Any = getattr(prior, "dist", None)
    named = getattr(scipy.stats, str(getattr(family, "name", "")), None)
    # A family of the user's own may have taken the name of one of SciPy's.
    if family is None or type(family) is not type(named):
        raise TypeError(f"{type(prior).__name__} is not one of SciPy's named distributions")
    return plain({"name": prior.dist.name, "args": prior.args, "kwds": prior.kwds})


def restored_prior(saved: Any) -> Any:
    """The prior that `plain_prior` described."""
    if not isinstance(saved, dict):
        return saved
    family = getattr(scipy.stats, str(saved.get("name")), None)
    # A file may name a distribution, and nothing else that can be called.
    if family is None or not (saved["name"] in _CLASSES or isinstance(family, scipy.stats.rv_continuous)):
        raise DataError(
            f"The saved prior {saved.get('name')!r} is no distribution of this SciPy. Give update priors=."
        )
    return family(*saved["args"], **saved["kwds"])
