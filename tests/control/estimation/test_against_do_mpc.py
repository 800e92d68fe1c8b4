"""While the window holds every sample, both moving horizons solve the same problem."""

import casadi as ca
import numpy as np
import pytest

import bhmopt as bo
from bhmopt.control.estimation.estimator import build_estimator
from bhmopt.control.estimation.horizon import WINDOW

A, B, PROCESS, SENSOR = np.array([[0.9, 0.05], [0.2, 0.8]]), np.array([0.3, 0.0]), np.array([0.1, 0.05]), 0.2


def by_do_mpc(first, inputs, readings, lower):
    from benchmarks.do_mpc_peer import do_mpc

    model = do_mpc.model.Model("discrete")
    x, u = model.set_variable("_x", "x", (2, 1)), model.set_variable("_tvp", "u")
    model.set_rhs("x", ca.DM(A) @ x + ca.DM(B) * u, process_noise=True)
    model.set_meas("y", x[1], meas_noise=True)
    model.setup()
    peer = do_mpc.estimator.MHE(model)
    peer.settings.n_horizon, peer.settings.t_step = len(readings), 1
    peer.settings.supress_ipopt_output()
    peer.settings.nlpsol_opts["ipopt.tol"] = 1e-10
    peer.set_default_objective(
        P_x=np.linalg.inv(first.covariance[:2, :2]), P_v=np.eye(1) / SENSOR**2, P_w=np.diag(PROCESS**-2)
    )
    peer.bounds["lower", "_x", "x"] = lower
    tvp, y = peer.get_tvp_template(), peer.get_y_template()
    for k, (move, reading) in enumerate(zip(inputs, readings, strict=True)):
        tvp["_tvp", k, "u"], y["y_meas", k] = move, reading
    peer.set_tvp_fun(lambda _: tvp)
    peer.set_y_fun(lambda _: y)
    peer.setup()
    peer.x0 = first.state
    peer.set_initial_guess()
    return peer.make_step(readings[-1:]).ravel()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("seed", range(2))
def test_estimates_match_do_mpcs_with_and_without_bounds(seed):
    # The plant is drained to zero, so that the bounds come into play.
    inputs, rng = np.full(WINDOW - 1, -0.6), np.random.default_rng(seed)
    readings = 0.6 * 0.7 ** np.arange(WINDOW) + rng.normal(0, SENSOR, WINDOW)
    found = {}
    for kind, lower in (("ekf", -np.inf), ("mhe", -np.inf), ("mhe", 0.0)):
        system = bo.System(
            lambda a, b, u: {"a": 0.9 * a + 0.05 * b + 0.3 * u, "b": 0.2 * a + 0.8 * b},
            states=dict.fromkeys("ab", (lower, None)),
            inputs={"u": (-1, 1)},
            dt=1,
            measurements=["b"],
        )
        noise = {"sensor_noise": {"b": SENSOR}, "process_noise": dict(zip("ab", PROCESS, strict=True))}
        estimator = build_estimator(system, kind=kind, **noise)
        belief = first = estimator.correct(estimator.start(), readings[:1], np.zeros(3))
        for move, reading in zip(inputs, readings[1:], strict=True):
            values = np.array([0, 0, move])
            belief = estimator.update(belief, values[None], np.array([reading]), values)
        assert belief.state == pytest.approx(by_do_mpc(first, inputs, readings[1:], lower), abs=1e-6)
        found[lower] = belief.state
    assert found[-np.inf][0] < -0.1
