"""The solver under the name "ipopt", with what callers expect of Pyomo's interface to the executable."""

import sys
from typing import Any

from pyomo.common.collections import Bunch

from bhmopt.solver.ipopt.outcome import Outcome
from bhmopt.solver.plugin.interface import IpoptConfig
from bhmopt.solver.plugin.legacy import LegacyIpopt, as_solution
from bhmopt.solver.plugin.suffixes import Loader


class ClassicIpopt(LegacyIpopt):
    type = "ipopt"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.options = self.config.solver_options.value()
        self.config.solver_options.reset()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "options" and name in self.__dict__:
            # In a Bunch, an option that is not set reads as None.
            self.__dict__[name] = Bunch(**value)
        else:
            super().__setattr__(name, value)

    def executable(self) -> str:
        """The program in which Ipopt runs, which is this Python."""
        return sys.executable

    def set_executable(self, name: str | None = None, validate: bool = True) -> None:
        """Accepted and not used."""

    def version(self) -> tuple[int, ...]:
        return (*super().version(), 0)

    def _lasting_options(self) -> dict[str, Any]:
        return super()._lasting_options() | dict(self.options)

    def _scales_by_default(self, config: IpoptConfig) -> bool:
        # The executable reads scaling_factor only under nlp_scaling_method=user-scaling.
        return False

    def _load(self, model: Any, outcome: Outcome, loader: Loader) -> None:
        super()._load(model, outcome, loader)
        if hasattr(model, "solutions"):
            solution, symbols = as_solution(outcome, loader)
            model.solutions.clear(clear_symbol_maps=False)
            model.solutions.add_symbol_map(symbols)
            model.solutions.index = model.solutions.add_solution(solution, id(symbols))
