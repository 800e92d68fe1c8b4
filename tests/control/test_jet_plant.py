import numpy as np
import pytest

from models import plasma_jet_plant as jet

STEADY = [
    (1.5, 1, 30.6323, 56.3535),
    (1.5, 6, 23.8753, 26.1111),
    (3, 1, 41.2645, 92.7071),
    (3, 2, 35.2789, 56.5082),
    (5, 3, 40.2744, 60.6411),
    (8, 1, 76.7054, 213.8856),
    (8, 6, 40.6681, 52.5927),
]


@pytest.mark.parametrize(("P", "q", "Ts", "Tg"), STEADY)
def test_closed_form_and_dae_reach_the_reference_steady_state(P, q, Ts, Tg):
    settled = jet.plant(jet.START, {"P": P, "q": q}, duration=60.0)
    for state in (jet.steady_state(P, q), settled):
        assert (state["Ts"], state["Tg"]) == pytest.approx((Ts, Tg), abs=1e-3)


@pytest.mark.parametrize(
    ("before", "after", "name", "expected"),
    [
        ((3, 2), (5, 2), "Ts", [35.6063, 39.1101, 41.5757, 44.0081, 45.3883]),
        ((3, 2), (5, 2), "Tg", [78.2670, 80.8470, 80.8470, 80.8470, 80.8470]),
        ((3, 1), (3, 3), "Ts", [40.7845, 37.3282, 35.0856, 33.0993, 32.1953]),
    ],
)
def test_step_responses(before, after, name, expected):
    state, inputs = jet.steady_state(*before), dict(zip("Pq", after, strict=True))
    values = [jet.plant(state, inputs, duration=0.05)[name]]
    for step in range(1, 11):
        state = jet.plant(state, inputs)
        if step in (1, 2, 4, 10):
            values.append(state[name])
    assert values == pytest.approx(expected, abs=1e-3)


def test_dose_counts_only_from_35_degrees():
    assert jet.dose_increment(np.array([34.99, 35, 43])) == pytest.approx([0, 1 / 256 / 120, 1 / 120])


def test_log_inputs_act_until_the_next_row():
    log = jet.generate_log(60, noise=0)
    state = jet.steady_state(3, 2)
    for row in log.to_dict("records"):
        assert row["Ts"] == pytest.approx(state["Ts"])
        state = jet.plant(state, row)
    assert len(jet.mismatch_data(log)[1].dropna()) == 60
