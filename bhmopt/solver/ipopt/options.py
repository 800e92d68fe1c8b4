"""Turn options as users write them into options that Ipopt accepts, and choose the linear solver."""

import io
import logging
import re
import shlex
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.nlp import NlpFunctions
from bhmopt.compile.errors import SolverOptionError
from bhmopt.compile.threads import SOLVER_LOCK
from bhmopt.solver.ipopt.bundled import BundledIpopt
from bhmopt.solver.ipopt.external import LIBRARIES, Cyipopt, library_logger, load_error

logger = logging.getLogger("bhmopt.solver")
BACKENDS: dict[str, type[BundledIpopt] | type[Cyipopt]] = {"bundled": BundledIpopt, "cyipopt": Cyipopt}

# Without the last, Ipopt would read any ipopt.opt in the working directory.
QUIET: dict[str, Any] = {"print_level": 0, "sb": "yes", "option_file_name": ""}
# The QAMD ordering. MUMPS's own choice takes quadratic time on a dense row, such as a sum over scenarios.
_MUMPS = {"mumps_pivot_order": 6}
# Smaller systems of equations gain nothing from it. Those of IDAES's initialisation can be singular, and then
# converge or not by the order of the pivots, so they keep the order that they were developed with.
_MANY_EQUATIONS = 1000
# With a Hessian on the diagonal, matching large entries to it only adds fill-in. Ipopt still refines any
# step whose residual is poor. Systems of equations need more iterations with either, so they get neither.
_MUMPS_OPTIMISING = {"mumps_permuting_scaling": 0, "min_refinement_steps": 0}
TIME_LIMITS = ("max_wall_time", "max_cpu_time")
#: These are for the search over integers, and do not reach Ipopt.
SEARCH_OPTIONS = ("mip_gap", "node_limit")
FILES = ("output_file", "option_file_name")
_PUSHES = ("bound_push", "bound_frac", "slack_bound_push", "slack_bound_frac", "mult_bound_push")
_AMPL_ONLY = {"solver", "halt_on_ampl_error", "outlev", "wantsol"}
_SYNONYMS = {
    "maxit": "max_iter",
    "bonmin.allowable_fraction_gap": "mip_gap",
    "bonmin.node_limit": "node_limit",
}
_LINEAR_SOLVERS = ("ma27", "ma57", "ma77", "ma86", "ma97", "mumps", "pardiso", "pardisomkl", "spral", "wsmp")


def warm_start(push: float) -> dict[str, Any]:
    """The options that start from a point and its multipliers, moved at most `push` off their bounds."""
    return {"warm_start_init_point": "yes"} | {f"warm_start_{name}": push for name in _PUSHES}


def clean_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Strip the OF_ prefix, drop options of the AMPL executable, and read numbers and Booleans."""
    names = (_SYNONYMS.get(name, name.removeprefix("OF_")) for name in options)
    return {
        name: str(value) if name in FILES + LIBRARIES else _parsed(value)
        for name, value in zip(names, options.values(), strict=True)
        if name not in _AMPL_ONLY and value is not None
    }


def with_option_file(options: dict[str, Any]) -> dict[str, Any]:
    """`options`, with those of the file that they name in its place. As in Ipopt, the file's count first."""
    path = options.get("option_file_name")
    if not path:
        return options
    try:
        reader = shlex.shlex(Path(path).read_text("utf-8-sig", errors="replace"), posix=True)
        reader.whitespace_split, reader.escape, reader.quotes = True, "", '"'
        words = list(reader)
    except (OSError, ValueError) as error:
        raise SolverOptionError(f"The option_file_name '{path}' cannot be read: {error}.") from None
    if len(words) % 2:
        raise SolverOptionError(f"An option in the option_file_name '{path}' has no value.")
    # Of two entries for one option, Ipopt keeps the first.
    entries = reversed([*zip(map(str.lower, words[::2]), words[1::2], strict=True)])
    return options | clean_options(dict(entries)) | {"option_file_name": ""}


def _parsed(value: Any) -> float | str:
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    try:
        # Ipopt also reads Fortran's 1d-6.
        return float(re.sub(r"(?<=[\d.])[dD]", "e", value) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        return str(value)


def ipopt_options(
    options: Mapping[str, Any], backend: str, *, optimising: bool = False, equations: int = 0
) -> dict[str, Any]:
    """All that Ipopt is given: quiet defaults, `options` checked, and a linear solver that loads."""
    if backend not in BACKENDS:
        raise SolverOptionError(f"The backend must be one of {', '.join(BACKENDS)}, not {backend!r}.")
    options = clean_options(options)
    wanted = options.pop("linear_solver", None)
    checked = QUIET | {name: _checked(backend, name, value) for name, value in options.items()}
    libraries = tuple((name, checked[name]) for name in LIBRARIES if name in checked)
    chosen = _linear_solver(backend, wanted, libraries)
    tuned = _MUMPS | _MUMPS_OPTIMISING if optimising else _MUMPS if equations > _MANY_EQUATIONS else {}
    return (tuned if chosen == "mumps" else {}) | checked | {"linear_solver": chosen}


def _checked(backend: str, name: str, value: float | str) -> Any:
    if name == "output_file" and value:
        try:
            Path(str(value)).open("a").close()
        except OSError as error:
            raise SolverOptionError(f"The output_file '{value}' cannot be written: {error}.") from None
    if name in FILES + LIBRARIES:
        return value
    if name.startswith("bonmin."):
        raise SolverOptionError(
            f"Remove the option '{name}': integers are not searched by Bonmin. The search takes mip_gap, "
            "node_limit and a time limit."
        )
    if name in SEARCH_OPTIONS:
        if not (isinstance(value, float) and value >= 0):
            raise SolverOptionError(f"The option '{name}' must be a number of 0 or more, not {value!r}.")
        return value
    if name in TIME_LIMITS and isinstance(value, float) and value >= 0:
        return min(max(value, 1e-9), 1e20)
    return _typed(backend, name, value)


@lru_cache(maxsize=1024)
def _typed(backend: str, name: str, value: float | str) -> Any:
    """`value` with the type that Ipopt has for this option. Only Ipopt knows, so ask it."""
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**31
    explanation = ""
    for candidate in (int(value), value) if whole else (value,):
        try:
            _probe(backend, {name: candidate}, log := io.StringIO())
            return candidate
        except (RuntimeError, TypeError):
            explanation = log.getvalue().strip()
    raise SolverOptionError(
        f"Ipopt has no option '{name}' that takes the value {value!r}. {explanation}".strip()
    )


@cache
def _linear_solver(backend: str, wanted: Any, libraries: tuple[tuple[str, str], ...]) -> str:
    if wanted is not None and str(wanted).lower() not in _LINEAR_SOLVERS:
        raise SolverOptionError(f"linear_solver must be one of {', '.join(_LINEAR_SOLVERS)}, not {wanted!r}.")
    candidates = [str(wanted).lower()] if wanted else []
    candidates += ["ma57", "mumps", "ma27"]
    chosen = next((name for name in candidates if has_linear_solver(backend, name, libraries)), "mumps")
    if chosen != candidates[0] and (wanted or libraries):
        reasons = [load_error(path) for _, path in libraries]
        if libraries and not any(reasons):
            recent = BACKENDS[backend].version() >= (3, 14)
            old = f"Ipopt 3.13 takes no {libraries[0][0]}, and looks for libhsl on the library path."
            reasons = ["The library loads, but does not provide it." if recent else old]
        message = f"Ipopt could not load the linear solver {candidates[0]}, and uses {chosen}."
        library_logger.warning(" ".join([message, *filter(None, reasons)]))
    return chosen


@cache
def has_linear_solver(backend: str, name: str, libraries: tuple[tuple[str, str], ...] = ()) -> bool:
    """Whether Ipopt solves a small problem with it. Ipopt's own list names solvers that it cannot load."""
    try:
        return _probe(backend, {"linear_solver": name, **dict(libraries)}, io.StringIO()) == "Solve_Succeeded"
    except (RuntimeError, TypeError):
        return False


def _probe(backend: str, options: dict[str, Any], log: io.StringIO) -> str:
    zero, none = np.zeros(1), np.zeros(0)
    with SOLVER_LOCK, BACKENDS[backend].log_to(log):
        solver = BACKENDS[backend](_parabola(), QUIET | {"max_iter": 1} | options)
        return solver(zero, none, zero - np.inf, zero + np.inf, none, none, zero, none).status


@cache
def _parabola() -> NlpFunctions:
    x = ca.SX.sym("x")
    return NlpFunctions.from_scalars(x, ca.SX(0, 1), (x - 1) ** 2, ca.SX(0, 1))
