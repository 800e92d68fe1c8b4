"""Scenario-tree model predictive control, closed-loop simulation and safety studies."""

from bhmopt.control.evaluation.envelope import Envelope, trajectory_envelope
from bhmopt.control.evaluation.simulation import simulate
from bhmopt.control.evaluation.studies import Study, compare_controllers
from bhmopt.control.mpc import ScenarioTreeMPC
from bhmopt.control.risk import RiskCalibration, calibrate_risk
from bhmopt.control.scenarios import FixedScenarios
from bhmopt.control.step import Step

__all__ = [
    "Envelope",
    "FixedScenarios",
    "RiskCalibration",
    "ScenarioTreeMPC",
    "Step",
    "Study",
    "calibrate_risk",
    "compare_controllers",
    "simulate",
    "trajectory_envelope",
]
