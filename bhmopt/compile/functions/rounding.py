"""Find out whether a function's values are rounded, as those read from another program's output are."""

from collections.abc import Callable

_FINEST = 1e-13  # relative: a little above the rounding of a float
_JUMPS = 1000  # that a difference must span to give a slope to three digits


def resolution(shifted: Callable[[float], float], step: float, widest: float) -> tuple[float, float]:
    """The jump of a function of a shift from some point, or 0, and a step that is enough for a difference."""
    here = shifted(0.0)
    jump = _jump(shifted, here, widest) or _jump(shifted, here, -widest)
    while jump and 2 * step <= widest:
        change = abs(shifted(step) - here) + abs(shifted(-step) - here)
        if not change < _JUMPS * jump:  # or NaN, beyond the function's domain
            break
        step *= 2
    return jump, step


def _jump(shifted: Callable[[float], float], here: float, widest: float) -> float:
    """The first change on one side, if it comes all at once. A function can also be flat and continuous."""
    flat, changed = 0.0, _FINEST * widest
    while shifted(changed) == here:
        flat, changed = changed, 4 * changed
        if abs(flat) >= abs(widest):
            return 0.0
    if not flat:
        return 0.0
    while abs(changed - flat) > _FINEST * abs(widest):
        middle = (flat + changed) / 2
        flat, changed = (middle, changed) if shifted(middle) == here else (flat, middle)
    # Past a jump the function is flat again, while past a kink it goes on changing.
    beyond = shifted(changed)
    jump = abs(beyond - here)
    return jump if jump > _FINEST * abs(here) and shifted(changed + _FINEST * widest) == beyond else 0.0
