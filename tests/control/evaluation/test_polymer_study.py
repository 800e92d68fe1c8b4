"""The polymerisation reactor's nine scenarios, on the exact plant and at the corners."""

import pytest

from models import polymer

pytestmark = pytest.mark.study


@pytest.mark.parametrize("plant", polymer.PLANTS)
def test_the_batch_ends_with_no_violation(plant):
    result = polymer.batch(polymer.controller(polymer.SCENARIOS), *plant)
    assert result["steps over a limit"] == 0
    # do-mpc takes 1.85 h on the exact plant.
    assert result["hours"] <= (1.02 * 1.85 if plant == (1.0, 1.0) else 3.5)
