"""Optimise with a physics model that is wrong."""

from bhmopt import idaes, plots
from bhmopt.control import (
    Envelope,
    FixedScenarios,
    RiskCalibration,
    ScenarioTreeMPC,
    Step,
    Study,
    calibrate_risk,
    compare_controllers,
    simulate,
    trajectory_envelope,
)
from bhmopt.decisions import (
    ProgressiveHedging,
    Solution,
    StochasticValue,
    UncertainBlock,
    objective_surface,
    solve,
    value_of_stochastic_solution,
)
from bhmopt.dynamics import System
from bhmopt.dynamics.hybrid.system import HybridSystem
from bhmopt.errors import BhmoptError, DataError, FitError, LimitError, ModelError, SolveError
from bhmopt.expressions import maximum, minimum
from bhmopt.learning import (
    Validation,
    calibrate,
    cross_validate,
    emulate,
    fit_affine,
    fit_bnn,
    fit_gp,
    identify,
)
from bhmopt.predictors import (
    EquationModel,
    GaussianProcess,
    HybridModel,
    Network,
    Prediction,
    Predictor,
)
from bhmopt.scenarios import (
    Branches,
    MomentMatch,
    ScenarioGrid,
    corner_branches,
    fewest_branches,
    match_moments,
    sigma_branches,
)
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
    "trajectory_envelope",
    "use_as_ipopt",
    "value_of_stochastic_solution",
]
