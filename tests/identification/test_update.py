"""A learned system, fitted again with a new log."""

import pandas as pd
import pytest
from scipy import stats

import bhmopt as bo
from tests.identification.lags import PRIORS, lag, lag_log, plain_fit

OLD, NEW = lag_log(range(40)), lag_log(range(50), seed=1)


def assert_same(one, other):
    pd.testing.assert_frame_equal(one.draws, other.draws)
    pd.testing.assert_frame_equal(one.predict(NEW).std, other.predict(NEW).std)


@pytest.mark.parametrize("discrepancy", [True, False])
def test_an_update_is_a_fit_to_all_runs_also_after_saving(discrepancy, tmp_path):
    plain_fit(OLD, discrepancy=discrepancy).save(tmp_path / "model")
    both = pd.concat([OLD.assign(run=0), NEW.assign(run=1)])
    assert_same(bo.load(tmp_path / "model").update(NEW), plain_fit(both, discrepancy=discrepancy, runs="run"))


def test_rows_that_the_model_has_seen_count_once():
    assert_same(plain_fit(NEW[:30]).update(NEW), plain_fit(NEW))
    assert_same(plain_fit(NEW).update(NEW[:30]), plain_fit(NEW))
    window = plain_fit(NEW[:35]).update(NEW[20:])
    assert window.recipe.log.table["x"].count() == len(NEW)


def test_a_log_of_one_row_is_taken():
    learned = plain_fit(OLD)
    assert_same(learned.update(OLD[-1:]), learned)
    assert learned.update(NEW[:1]).recipe.log.table["x"].count() == len(OLD) + 1


def test_a_learned_dead_time_is_learned_again():
    system = lag().with_parameters({"late": 1})
    system = bo.System(
        system.formula,
        states={"x": None},
        inputs={"u": (0, 1)},
        parameters=system.parameters,
        delays={"u": "late"},
        dt=1,
        continuous=True,
    )
    first = plain_fit(lag_log(delay=3.5), system, priors=PRIORS | {"late": (0, 8)})
    second = first.update(lag_log(delay=3.5, seed=1))
    assert second.draws["late"].mean() == pytest.approx(3.5, abs=0.1)
    assert second.draws["late"].std() < first.draws["late"].std()


def test_a_prior_that_no_file_can_hold_is_asked_for(tmp_path):
    prior = stats.truncate(stats.Normal(mu=2, sigma=1), lb=0)
    learned = plain_fit(OLD, priors=PRIORS | {"gain": prior})
    learned.save(tmp_path / "model")
    with pytest.raises(bo.ModelError, match="without the prior of 'gain'"):
        bo.load(tmp_path / "model").update(NEW)
    assert_same(bo.load(tmp_path / "model").update(NEW, priors={"gain": prior}), learned.update(NEW))
