"""Optimise with a physics model that is wrong."""

from bhmopt import idaes, plots
from bhmopt.control.evaluation.envelope import Envelope, trajectory_envelope
from bhmopt.control.evaluation.simulation import simulate
from bhmopt.control.evaluation.studies import Study, compare_controllers
from bhmopt.control.mpc import ScenarioTreeMPC
from bhmopt.control.risk import RiskCalibration, calibrate_risk
from bhmopt.control.scenarios import FixedScenarios
from bhmopt.control.step import Step
from bhmopt.decisions.block import UncertainBlock
from bhmopt.decisions.experiments.suggest import suggest
from bhmopt.decisions.search.hedging import ProgressiveHedging
from bhmopt.decisions.search.solution import Solution
from bhmopt.decisions.search.solve import solve
from bhmopt.decisions.search.stochastic_value import StochasticValue, value_of_stochastic_solution
from bhmopt.decisions.search.surface import objective_surface
from bhmopt.dynamics.hybrid.system import HybridSystem
from bhmopt.dynamics.system import System
from bhmopt.errors import BhmoptError, DataError, FitError, LimitError, ModelError, SolveError
from bhmopt.expressions import maximum, minimum
from bhmopt.learning.calibration.gp_fit import fit_gp
from bhmopt.learning.calibration.hybrid_fit import calibrate
from bhmopt.learning.emulation.emulate import emulate
from bhmopt.learning.identification.fit import identify
from bhmopt.learning.networks.fit import fit_affine, fit_bnn
from bhmopt.learning.validation import Validation, cross_validate
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.glass_boxes.equation_model import EquationModel
from bhmopt.predictors.gp import GaussianProcess
from bhmopt.predictors.hybrid import HybridModel
from bhmopt.predictors.networks.network import Network
from bhmopt.predictors.prediction import Prediction
from bhmopt.scenarios.branches import Branches, corner_branches, sigma_branches
from bhmopt.scenarios.grid import ScenarioGrid
from bhmopt.scenarios.matching import MomentMatch, fewest_branches, match_moments
from bhmopt.solver import use_as_ipopt
from bhmopt.storage import load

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
