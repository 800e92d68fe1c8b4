"""Exchange scaling factors, multipliers and solutions with a model, in Pyomo's sign convention."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pyomo.common.collections import ComponentMap
from pyomo.contrib.solver.common.solution_loader import SolutionLoader
from pyomo.core import value
from pyomo.core.base.suffix import SuffixFinder

from bhmopt.compile.errors import UnsupportedModelError
from bhmopt.solver.ipopt.problem import CompiledProblem
from bhmopt.solver.ipopt.scaling import Scaling
from bhmopt.solver.ipopt.solution import ArraySolution


def _factor_finder(block: Any, suffixes: list[Any]) -> Any:
    if not any(suffix.local_name == "scaling_factor" and len(suffix) for suffix in suffixes):
        return None
    return SuffixFinder("scaling_factor", 1.0, context=None if block.is_indexed() else block)


def reverses_objective(block: Any, suffixes: list[Any], objective: Any) -> bool:
    """Whether the objective's scaling factor is negative, which makes Ipopt maximise it."""
    finder = _factor_finder(block, suffixes)
    return bool(finder and value(finder.find(objective)) < 0)


def read_scaling(block: Any, suffixes: list[Any], problem: CompiledProblem) -> Scaling | None:
    """The sizes of the factors in the `scaling_factor` suffixes, or None if they are all 1."""
    if not (finder := _factor_finder(block, suffixes)):
        return None
    components = [*problem.variables, *problem.constraints, *([problem.objective] * problem.has_objective)]
    for kind in {type(constraint.parent_component()) for constraint in problem.constraints}:
        # Pyomo's maps would hash a MatrixConstraint as they do its base class, once they have met that.
        if kind.__hash__ is None:
            ComponentMap.hasher.hashable(kind, False)
    factors = np.abs(np.array([value(finder.find(component)) for component in components], dtype=float))
    for i in np.flatnonzero(~np.isfinite(factors) | (factors == 0)):
        raise UnsupportedModelError(
            f"The scaling factor of '{components[i].name}' is {factors[i]}. It must be finite and not zero."
        )
    if (factors == 1).all():
        return None
    x, g, objective = np.split(factors, np.cumsum([len(problem.variables), len(problem.constraints)]))
    return Scaling(float(objective.prod()), x, g)


def read_multipliers(suffixes: list[Any], problem: CompiledProblem) -> tuple[np.ndarray, np.ndarray]:
    """(λx, λg) from the suffixes `ipopt_zL_in`, `ipopt_zU_in` and `dual`."""

    def exported(name: str, components: list[Any]) -> np.ndarray:
        entries: dict[int, Any] = {}
        for suffix in reversed(suffixes):
            if suffix.local_name == name and suffix.export_enabled():
                for key, entry in suffix.items():
                    members = key.values() if key is not None and key.is_indexed() else (key,)
                    entries.update((id(member), entry) for member in members)
        return -problem.sense * np.array([entries.get(id(c)) or 0.0 for c in components], dtype=float)

    x_multipliers = exported("ipopt_zL_in", problem.variables) + exported("ipopt_zU_in", problem.variables)
    return x_multipliers, exported("dual", problem.constraints)


class Loader(SolutionLoader):
    """One solution. It stays valid after later solves."""

    def __init__(self, suffixes: list[Any], problem: CompiledProblem, solution: ArraySolution) -> None:
        self._suffixes, self._problem, self._solution = suffixes, problem, solution

    def get_number_of_solutions(self) -> int:
        return 1

    def load_vars(self, vars_to_load: Sequence[Any] | None = None) -> None:
        if vars_to_load is None:
            self._problem.load(self._solution.x)
        else:
            super().load_vars(vars_to_load)

    def get_vars(self, vars_to_load: Sequence[Any] | None = None) -> ComponentMap:
        values = ComponentMap(zip(self._problem.variables, self._solution.x.tolist(), strict=True))
        chosen = values if vars_to_load is None else vars_to_load
        return ComponentMap((variable, values.get(variable, variable.value)) for variable in chosen)

    def get_duals(self, cons_to_load: Sequence[Any] | None = None) -> dict[Any, float]:
        problem = self._problem
        values = (-problem.sense * self._solution.g_multipliers).tolist()
        duals = dict.fromkeys(problem.structure.constraints, 0.0)
        duals.update(zip(problem.constraints, values, strict=True))
        return duals if cons_to_load is None else {each: duals[each] for each in cons_to_load}

    def get_reduced_costs(self, vars_to_load: Sequence[Any] | None = None) -> ComponentMap:
        costs = self._by_variable(self._solution.x_multipliers)
        chosen = costs if vars_to_load is None else vars_to_load
        return ComponentMap((variable, costs.get(variable, 0.0)) for variable in chosen)

    def _by_variable(self, multipliers: np.ndarray, kept: Any = slice(None)) -> ComponentMap:
        variables, values = self._problem.variables, (-self._problem.sense * multipliers).tolist()
        return ComponentMap((variables[i], values[i]) for i in np.arange(len(values))[kept])

    def suffix_values(self, name: str) -> Any:
        """What an import suffix of this name receives."""
        if name in ("ipopt_zL_out", "ipopt_zU_out"):
            upper = name == "ipopt_zU_out"
            part = (np.maximum if upper else np.minimum)(self._solution.x_multipliers, 0.0)
            return self._by_variable(part, np.isfinite(self._problem.variable_bounds()[upper]))
        return self.get_duals() if name == "dual" else self.get_reduced_costs() if name == "rc" else {}

    def load_import_suffixes(self) -> None:
        filled = set()
        for suffix in self._suffixes:  # outermost first
            if suffix.import_enabled():
                suffix.clear()
                if suffix.local_name not in filled:
                    filled.add(suffix.local_name)
                    suffix.update(self.suffix_values(suffix.local_name))
