"""Nominal MPC in CasADi with Fatrop, a solver that is written for optimal control."""

import casadi as ca
import numpy as np

from bhmopt.compile.derivatives.calls import BufferedFunction


class FatropController:
    """Multiple shooting, started from the last solution. An ODE takes one Runge–Kutta step a sample.

    The previous inputs are further states, so that the moves can be penalised stage by stage.
    """

    def __init__(self, system, dynamics, cost, *, horizon, move_penalty, start, inputs):
        size, count = len(system.states), len(system.inputs)
        x = [ca.SX.sym(f"x{k}", size + count) for k in range(horizon + 1)]
        u = [ca.SX.sym(f"u{k}", count) for k in range(horizon)]
        now = ca.SX.sym("now", size + count)
        states, box = (system.bounds(limits, system.defaults) for limits in (system.states, system.inputs))

        def model(state, inputs):
            return ca.vertcat(*dynamics(*ca.vertsplit(state), *ca.vertsplit(inputs)).values())

        def advance(state, inputs):
            slopes = [model(state, inputs)]
            if not system.continuous:
                return slopes[0]
            for share in (0.5, 0.5, 1.0):
                slopes.append(model(state + share * system.dt * slopes[-1], inputs))
            return state + system.dt / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])

        free = np.tile([[-np.inf], [np.inf]], count)
        variables, bounds, gaps, objective = [], [], [], 0
        for k in range(horizon):
            variables += [x[k], u[k]]
            bounds += [states if k else np.tile([[-np.inf], [np.inf]], size), free, box]
            gaps += [x[k + 1] - ca.vertcat(advance(x[k][:size], u[k]), u[k]), *([] if k else [x[0] - now])]
            moves = (u[k] - x[k][size:]) / np.ptp(box, axis=0)
            objective += cost(*ca.vertsplit(x[k][:size])) + move_penalty * ca.sumsqr(moves)
        problem = {"x": ca.vertcat(*variables, x[-1]), "p": now, "f": objective, "g": ca.vertcat(*gaps)}
        options = {
            "structure_detection": "auto",
            "equality": [True] * problem["g"].numel(),
            "print_time": False,
            "fatrop": {"print_level": 0, "mu_init": 1e-6, "bound_push": 1e-6},
        }
        self.solver = BufferedFunction(ca.nlpsol("peer", "fatrop", problem, options))
        self.bounds = np.hstack([*bounds, states, free])
        self.guess = np.tile(np.r_[start, inputs, inputs], horizon + 1)[:-count]
        self.multipliers = 0.0, 0.0
        self.first = slice(size + count, size + 2 * count)

    def step(self, state, previous):
        self.guess, _, _, *multipliers, _ = self.solver(
            self.guess, np.r_[state, previous], *self.bounds, 0.0, 0.0, *self.multipliers
        )
        self.multipliers = multipliers
        return self.guess[self.first]
