"""The same scenario trees in do-mpc, for the controller's benchmark and tests."""

import warnings

import casadi as ca
import numpy as np

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # It warns of each optional feature that is not installed.
    import do_mpc

QUIET = {"ipopt.print_level": 0, "ipopt.sb": "yes", "print_time": False}
WARM_START = {
    "ipopt.warm_start_init_point": "yes",
    "ipopt.mu_init": 1e-4,
    "ipopt.warm_start_bound_push": 1e-6,
    "ipopt.warm_start_slack_bound_push": 1e-6,
    "ipopt.warm_start_mult_bound_push": 1e-6,
}


def peer_controller(
    system,
    dynamics,
    table,
    *,
    horizon,
    robust_horizon,
    terminal_cost,
    move_penalty,
    start,
    inputs,
    stage_cost=None,
    options=None,
    scaling=None,
):
    """A do-mpc controller with equally likely branches. The costs take the dict of states.

    For an ODE, do-mpc cannot add the mismatch at the end of a step, so it is spread over the step.
    """
    model = do_mpc.model.Model("continuous" if system.continuous else "discrete")
    x = {name: model.set_variable("_x", name) for name in system.states}
    u = {name: model.set_variable("_u", name) for name in system.inputs}
    mismatch = {name: model.set_variable("_p", f"mismatch_{name}") for name in table}
    parameters = {name: mismatch[name] for name in table if name in system.parameters}
    for name, value in dynamics(**x, **u, **parameters).items():
        model.set_rhs(name, value + mismatch.get(name, 0) / (system.dt if system.continuous else 1))
    model.setup()

    mpc = do_mpc.controller.MPC(model)
    mpc.set_param(
        n_horizon=horizon,
        n_robust=robust_horizon,
        t_step=system.dt,
        use_terminal_bounds=True,
        store_full_solution=False,
        nlpsol_opts=QUIET | (options or {}),
    )
    x = {name: model.x[name] for name in system.states}
    mpc.set_objective(mterm=terminal_cost(x), lterm=stage_cost(x) if stage_cost else ca.SX(0))
    for kind, limits in (("_x", system.states), ("_u", system.inputs)):
        for name, (low, high) in limits.items():
            mpc.bounds["lower", kind, name] = -np.inf if low is None else low
            mpc.bounds["upper", kind, name] = np.inf if high is None else high
            own = 1 if None in (low, high) else high - low
            mpc.scaling[kind, name] = own if scaling is None else scaling.get(name, 1)
    # do-mpc penalises the moves of the scaled inputs.
    weights = move_penalty if isinstance(move_penalty, dict) else dict.fromkeys(system.inputs, move_penalty)
    mpc.set_rterm(
        **{n: w * (float(mpc.scaling["_u", n]) / np.ptp(system.inputs[n])) ** 2 for n, w in weights.items()}
    )
    template = mpc.get_p_template(len(table))
    for branch, row in enumerate(table.to_numpy()):
        template["_p", branch] = row
    mpc.set_p_fun(lambda _: template)
    mpc.settings.cons_check_colloc_points = False
    mpc.setup()
    mpc.x0, mpc.u0 = np.array([start[name] for name in system.states]), np.array(list(inputs.values()))
    mpc.set_initial_guess()
    return mpc
