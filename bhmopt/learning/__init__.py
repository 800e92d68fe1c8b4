"""From tables to predictors."""

from bhmopt.learning.calibration.gp_fit import fit_gp
from bhmopt.learning.calibration.hybrid_fit import calibrate
from bhmopt.learning.emulation.emulate import emulate
from bhmopt.learning.identification.fit import identify
from bhmopt.learning.networks.fit import fit_affine, fit_bnn
from bhmopt.learning.validation import Validation, cross_validate

__all__ = [
    "Validation",
    "calibrate",
    "cross_validate",
    "emulate",
    "fit_affine",
    "fit_bnn",
    "fit_gp",
    "identify",
]
