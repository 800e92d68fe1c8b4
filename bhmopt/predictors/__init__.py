"""Learned models, as numbers or as Pyomo expressions."""

from bhmopt.predictors.base import Predictor
from bhmopt.predictors.prediction import Prediction

__all__ = [
    "Prediction",
    "Predictor",
]
