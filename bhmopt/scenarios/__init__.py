"""From distributions to a few weighted points."""

from bhmopt.scenarios.branches import Branches, corner_branches, sigma_branches
from bhmopt.scenarios.grid import ScenarioGrid
from bhmopt.scenarios.matching import MomentMatch, fewest_branches, match_moments

__all__ = [
    "Branches",
    "MomentMatch",
    "ScenarioGrid",
    "corner_branches",
    "fewest_branches",
    "match_moments",
    "sigma_branches",
]
