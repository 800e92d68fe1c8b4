"""Optimise with a physics model that is wrong."""

from bhmopt import idaes, plots
from bhmopt.calibration.emulation.emulate import emulate
from bhmopt.calibration.gaussian_process import GaussianProcess
from bhmopt.calibration.gp_fit import fit_gp
from bhmopt.calibration.hybrid import HybridModel
from bhmopt.calibration.hybrid_fit import calibrate
from bhmopt.control.evaluation.envelope import Envelope, trajectory_envelope
from bhmopt.control.evaluation.simulation import simulate
from bhmopt.control.evaluation.studies import Study, compare_controllers
from bhmopt.control.mpc import ScenarioTreeMPC
from bhmopt.control.risk import RiskCalibration, calibrate_risk
from bhmopt.control.scenarios import FixedScenarios
from bhmopt.control.step import Step
from bhmopt.decisions.block import UncertainBlock
from bhmopt.decisions.search.hedging import ProgressiveHedging
from bhmopt.decisions.search.solution import Solution
from bhmopt.decisions.search.solve import solve
from bhmopt.decisions.search.stochastic_value import StochasticValue, value_of_stochastic_solution
from bhmopt.decisions.search.surface import objective_surface
from bhmopt.dynamics.system import System
from bhmopt.errors import BhmoptError, DataError, FitError, LimitError, ModelError, SolveError
from bhmopt.experiments.suggest import suggest
from bhmopt.expressions import maximum, minimum
from bhmopt.identification.fit import identify
from bhmopt.identification.system import HybridSystem
from bhmopt.networks.fit import fit_affine, fit_bnn
from bhmopt.networks.network import Network
from bhmopt.physics.equation_model import EquationModel
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.prediction import Prediction
from bhmopt.scenarios.branches import Branches, corner_branches, sigma_branches
from bhmopt.scenarios.grid import ScenarioGrid
from bhmopt.scenarios.matching import MomentMatch, fewest_branches, match_moments
from bhmopt.solver import use_as_ipopt
from bhmopt.storage import load
from bhmopt.validation import Validation, cross_validate

__all__ = [
    "BhmoptError",
    "Branches",
    "DataError",
    "Envelope",
    "EquationModel",
    "FitError",
    "FixedScenarios",
    "GaussianProcess",
    "HybridModel",
    "HybridSystem",
    "LimitError",
    "ModelError",
    "MomentMatch",
    "Network",
    "Prediction",
    "Predictor",
    "ProgressiveHedging",
    "RiskCalibration",
    "ScenarioGrid",
    "ScenarioTreeMPC",
    "Solution",
    "SolveError",
    "Step",
    "StochasticValue",
    "Study",
    "System",
    "UncertainBlock",
    "Validation",
    "calibrate",
    "calibrate_risk",
    "compare_controllers",
    "corner_branches",
    "cross_validate",
    "emulate",
    "fewest_branches",
    "fit_affine",
    "fit_bnn",
    "fit_gp",
    "idaes",
    "identify",
    "load",
    "match_moments",
    "maximum",
    "minimum",
    "objective_surface",
    "plots",
    "sigma_branches",
    "simulate",
    "solve",
    "suggest",
    "trajectory_envelope",
    "use_as_ipopt",
    "value_of_stochastic_solution",
]
