"""The backends by name."""

import logging

from bhmopt.solver.ipopt.bundled import BundledIpopt
from bhmopt.solver.ipopt.external import Cyipopt

logger = logging.getLogger("bhmopt.solver")

BACKENDS: dict[str, type[BundledIpopt] | type[Cyipopt]] = {"bundled": BundledIpopt, "cyipopt": Cyipopt}
