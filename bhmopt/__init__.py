"""Optimise with a physics model that is wrong."""

from bhmopt import idaes, plots  # noqa: F401
from bhmopt.control import *  # noqa: F403
from bhmopt.decisions import *  # noqa: F403
from bhmopt.errors import *  # noqa: F403
from bhmopt.expressions import maximum, minimum  # noqa: F401
from bhmopt.learning import *  # noqa: F403
from bhmopt.predictors import *  # noqa: F403
from bhmopt.scenarios import *  # noqa: F403
from bhmopt.solver import *  # noqa: F403
