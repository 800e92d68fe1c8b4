"""A whole flowsheet with a recycle, from wide priors to a decision."""

import pytest

import bhmopt as bo


@pytest.mark.study
def test_the_hda_flowsheet_is_calibrated_and_meets_a_joint_specification():
    pytest.importorskip("idaes_examples")
    from benchmarks import hda_flowsheet as hda

    box = hda.glass_box(hda.build())
    hybrid = bo.calibrate(box, *hda.experiments(box), priors=hda.PRIORS)
    for name, truth in hda.TRUTH.items():
        assert abs(hybrid.draws[name].mean() - truth) < 3 * hybrid.draws[name].std() < 3
    bo.solve(m := hda.design(hybrid))
    true = box.solve({name: m.setting[name].value for name in hda.INPUTS}, hda.TRUTH).iloc[0]
    assert 0.82 < true["purity"] < 0.84
    assert 0.18 < true["production"] < 0.2
