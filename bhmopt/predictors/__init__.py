"""Learned models, as numbers or as Pyomo expressions."""

from bhmopt.predictors.base import Predictor
from bhmopt.predictors.glass_boxes.equation_model import EquationModel
from bhmopt.predictors.gp import GaussianProcess
from bhmopt.predictors.hybrid import HybridModel
from bhmopt.predictors.networks.network import Network
from bhmopt.predictors.prediction import Prediction

__all__ = [
    "EquationModel",
    "GaussianProcess",
    "HybridModel",
    "Network",
    "Prediction",
    "Predictor",
]
