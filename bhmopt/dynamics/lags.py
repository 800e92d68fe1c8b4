"""A model's equations with its dead times as ordinary parameters, so that they have slopes."""

from itertools import pairwise

import casadi as ca

from bhmopt.dynamics.model import DynamicModel

_SAME_KNOT = 1e-6  # steps: between closer knots, a slope would be all rounding


def lagged_equations(model: DynamicModel, values: ca.SX) -> tuple[ca.SX, ca.SX]:
    """The rates (or next states) and the measurements, at the dead times that `values` holds."""
    named = dict(zip(model.names, ca.vertsplit(values), strict=True))
    lags = {name: named[steps] if isinstance(steps, str) else steps for name, steps in model.delays.items()}
    for name in model.knots.keys() & model.arrivals.keys():
        # A learned input lies between the values that it had at the dead times of its knots.
        default = model.dead_time(name)
        held = {
            knot: named[f"{name}@{knot}"] for knot in model.knots[name] if abs(knot - default) > _SAME_KNOT
        }
        knots = sorted([(default, named[name]), *held.items()])
        named[name] = knots[0][1]
        for (low, earlier), (high, later) in pairwise(knots):
            share = ca.if_else(lags[name] < high, (lags[name] >= low) * (lags[name] - low) / (high - low), 1)
            named[name] += share * (later - earlier)

    acting = ca.vcat(list(named.values()))
    rates, readings = model.compiled.explicit(acting)
    states = slice(rates.numel())
    for sensor, name in enumerate(model.measurements):
        if name in model.knots or (name in lags and not model.continuous):
            # The reading is placed at its anchor, and the rates lead from there to its own time.
            anchor = float(model.reading_anchors[sensor]) if name in model.knots else ca.ceil(lags[name])
            moved = ca.SX(acting)
            moved[states] += (anchor - lags[name]) * (
                rates * model.dt if model.continuous else rates - acting[states]
            )
            readings[sensor] = model.compiled.explicit(moved)[1][sensor]
    return rates, readings
