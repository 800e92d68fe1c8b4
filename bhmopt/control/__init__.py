"""Scenario-tree model predictive control, closed-loop simulation and safety studies."""

from bhmopt.control.envelope import trajectory_envelope
from bhmopt.control.mpc import ScenarioTreeMPC
from bhmopt.control.risk import calibrate_risk
from bhmopt.control.simulation import simulate
from bhmopt.control.step import Step
from bhmopt.control.studies import Study, compare_controllers
from bhmopt.control.system import System
from bhmopt.control.treatments import FixedScenarios

__all__ = [
    "FixedScenarios",
    "ScenarioTreeMPC",
    "Step",
    "Study",
    "System",
    "calibrate_risk",
    "compare_controllers",
    "simulate",
    "trajectory_envelope",
]
