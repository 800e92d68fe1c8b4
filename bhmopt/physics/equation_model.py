"""A square Pyomo model as a glass box."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo

from bhmopt.compile.errors import UnsupportedModelError
from bhmopt.data.tables import numeric_table
from bhmopt.display import Report
from bhmopt.errors import DataError, LimitError, ModelError, SolveError, listing
from bhmopt.expressions import NUMBERS, Algebra, BlockAlgebra, objects
from bhmopt.expressions.algebra import assign
from bhmopt.physics.base import GlassBox
from bhmopt.physics.copies import EquationCopies
from bhmopt.physics.equation_reader import (
    Equations,
    built_model,
    find_component,
    read_equations,
    read_units,
    refuse_discrete,
    refuse_shared,
)
from bhmopt.physics.parmest.experiments import read_experiments
from bhmopt.physics.profile import ProfileModel
from bhmopt.physics.ranges import InputRanges
from bhmopt.solver.equations.implicit import ImplicitFunction
from bhmopt.solver.equations.roots import SquareSystem
from bhmopt.solver.plugin.any_solver import available_solver, run_solver
from bhmopt.storage import Caching, Immutable, assembled, stored

# Solvers end slightly outside a bound, and finite differences step across it.
_INPUT_SLACK = 1e-4
_FEWEST_TO_SORT = 10_000


@stored("EquationModel", "inputs parameters outputs units equations")
@dataclass(frozen=True, init=False, repr=False, eq=False)
class EquationModel(GlassBox, Report, Immutable, Caching):
    """A glass box whose outputs come from solving r(z, x, θ) = 0 within the variables' bounds.

    Give it to `bo.calibrate` or `bo.HybridModel` in place of a function. The equations are read once and
    kept as plain data, so the predictor saves, loads and solves without `build` or IDAES.

    Args:
        build: Returns a Pyomo model that is square once the inputs and parameters are fixed. Pyomo.DAE
            models must be discretised. If the equations have several solutions, the one that is followed
            is the one found from the values that `build` leaves in the model.
        inputs: The path of a Var or a mutable Param for each input column, such as `"fs.unit.volume[0]"`.
        parameters: The same for each parameter.
        outputs: The path of a Var or an Expression for each output column.
    """

    inputs: tuple[str, ...]
    parameters: tuple[str, ...]
    outputs: tuple[str, ...]
    #: The model's own units for the inputs and outputs that have them, as text. Data must be in these.
    units: dict[str, str]
    equations: Equations
    needs_solve = True

    def __init__(
        self,
        build: Callable[[], Any],
        *,
        inputs: Mapping[str, str],
        parameters: Mapping[str, str],
        outputs: Mapping[str, str],
    ) -> None:
        paths = {"input": inputs, "parameter": parameters, "output": outputs}
        for kind, given in paths.items():
            if not isinstance(given, Mapping) or not given:
                raise ModelError(f"{kind}s must be a dict from each {kind}'s name to its path in the model.")
        names = [str(name).strip() for given in paths.values() for name in given]
        if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
            raise ModelError(f"{listing(repeated)} names more than one input, parameter or output.")
        model = built_model(build)
        # Looking up a path can make IDAES build a property, so this comes before the equations are read.
        x, theta, y = (
            {str(name).strip(): find_component(model, name, path, kind) for name, path in given.items()}
            for kind, given in paths.items()
        )
        refuse_discrete(theta, "parameter")
        settable = x | theta
        refuse_shared(settable)
        equations = read_equations(model, list(settable.values()), list(y.values()))
        used = equations.formula.arguments
        if idle := [name for position, name in enumerate(settable) if str(position) not in used]:
            raise ModelError(
                f"No active constraint or output uses {listing(idle)}. If build takes its pyo.value, or "
                "multiplies it by zero, write the component itself into the equations."
            )
        vars(self).update(inputs=tuple(x), parameters=tuple(theta), outputs=tuple(y))
        vars(self).update(units=read_units(x | y), equations=equations)

    @classmethod
    def from_parmest(
        cls, experiments: Sequence[Any], *, inputs: Sequence[str] = ()
    ) -> tuple["EquationModel | ProfileModel", pd.DataFrame, pd.DataFrame]:
        """The glass box, `X` and `Y` that `bo.calibrate` needs, from parmest's labelled Experiments.

        The parameters are the `unknown_parameters`, the outputs are the `experiment_outputs`, and the inputs
        are whatever differs between the experiments. Outputs that were measured along a ContinuousSet get a
        row for each sample, with that set as one more input.

        Args:
            experiments: The list that `parmest.Estimator` takes.
            inputs: Names of fixed Vars or mutable Params to keep as inputs though all experiments share them.
        """
        parts, layout, X, Y = read_experiments(
            experiments, [inputs] if isinstance(inputs, str) else list(inputs)
        )
        box = assembled(cls, **parts)
        if layout.axis is None:
            return box, X, Y
        places = {name: position for position, name in enumerate(box.outputs)}
        columns = np.array([[places[each.name] for each in column] for column in layout.columns.values()])
        return ProfileModel(box, layout.axis, layout.grid, tuple(layout.columns), columns), X, Y

    @property
    def _given(self) -> int:
        return len(self.inputs) + len(self.parameters)

    @property
    def input_ranges(self) -> InputRanges:
        inputs = slice(len(self.inputs))
        return InputRanges(self.inputs, self.equations.lower[inputs], self.equations.upper[inputs])

    @cached_property
    def _start(self) -> np.ndarray:
        """The unknowns as built. One with no value starts at 1, since 0 makes products singular."""
        start = np.nan_to_num(self.equations.start, nan=1.0)
        return np.clip(start, self.equations.lower, self.equations.upper)[self._given :]

    @cached_property
    def _function(self) -> ImplicitFunction:
        equations, given = self.equations, self._given
        system = SquareSystem(equations.residuals, equations.lower[given:], equations.upper[given:], given)
        nominal = equations.start[:given]
        function = ImplicitFunction(system, self._start, nominal, len(self.parameters), equations.outputs)
        if function.reference is self._start and (start := self._solved_as_built()) is not None:
            return ImplicitFunction(system, start, nominal, len(self.parameters), equations.outputs)
        return function

    def _solved_as_built(self) -> np.ndarray | None:
        """The unknowns by the whole solver, which rescales and restarts where one run of Ipopt is lost."""
        equations, given, model = self.equations, self._given, pyo.ConcreteModel()
        if np.isnan(equations.start[:given]).any():
            return None
        model.x = pyo.Var(range(len(equations.names)))
        p, z = np.split(objects(model.x.values()), [given])
        for variable, value in zip(p, equations.start.tolist(), strict=False):
            variable.fix(value)
        for variable, *bounds in zip(z, equations.lower[given:], equations.upper[given:], strict=True):
            variable.bounds = tuple(map(float, bounds))
        assign(z, self._start)
        residuals = equations.residuals(list(z), list(p), BlockAlgebra(model))
        model.equations = pyo.ConstraintList(rule=[residual == 0 for residual in residuals])
        solved = run_solver(available_solver("bhmopt_ipopt"), model).optimal
        return np.array([variable.value for variable in z]) if solved else None

    def solve(self, X: Any, parameters: Mapping[str, float] | None = None) -> pd.DataFrame:
        """The outputs at each row of `X`. Parameters that are not given keep the values from `build`."""
        table = numeric_table(X, "X", columns=self.inputs)
        built = dict(zip(self.parameters, self.equations.start[len(self.inputs) :], strict=False))
        chosen = {} if parameters is None else dict(parameters)
        if unknown := [name for name in chosen if name not in built]:
            raise ModelError(f"{listing(unknown)} is none of the parameters, {listing(self.parameters)}.")
        theta = numeric_table(
            pd.DataFrame([built | chosen]), "parameters", columns=self.parameters
        ).to_numpy()
        self.check_inputs(table)
        values = self.values(table.to_numpy(), theta)[0]
        if len(failed := np.flatnonzero(np.isnan(values).any(axis=1))):
            reason = self.explain(table.to_numpy()[failed[0]], theta[0])
            raise SolveError(f"The model has no solution at row {table.index[failed[0]]} of X: {reason}.")
        return pd.DataFrame(values, index=table.index, columns=list(self.outputs))

    @property
    def is_code(self) -> bool:
        """Whether the equations call an external function."""
        return super().is_code or any(callable(operation) for operation, *_ in self.equations.formula.steps)

    def stated_units(self) -> dict[str, str]:
        return self.units

    def check_inputs(self, X: pd.DataFrame) -> None:
        x = X[list(self.inputs)].to_numpy()
        for row, column in np.argwhere(self._outside(x, 0))[:1]:
            raise DataError(
                f"Row {X.index[row]} of X has {self.inputs[column]!r} outside the model's bounds: "
                f"{self._breach(column, x[row, column])}. Check its units, or widen the bound in build."
            )

    def explain(self, x: np.ndarray, theta: np.ndarray) -> str:
        p = np.concatenate([x, theta])
        for position in np.flatnonzero(self._outside(p, 0))[:1]:
            return self._breach(position, p[position])
        if root := self._function.unbounded(p):
            for position in self._function.system.violations(root)[:1]:
                return self._breach(self._given + position, root.z[position])
        return "neither Newton's method nor Ipopt found an isolated root within the bounds"

    def _breach(self, position: int, value: float) -> str:
        name, low, high = (getattr(self.equations, part)[position] for part in ("names", "lower", "upper"))
        return f"{name} would be {value:.6g}, and must lie in [{low:.6g}, {high:.6g}]"

    def _outside(self, values: np.ndarray, first: int) -> np.ndarray:
        """Which of `values`, whose last axis is [x, θ] from `first` on, break their bounds."""
        lower, upper = (limit[first : first + values.shape[-1]] for limit in self._limits)
        return (values < lower) | (values > upper)

    @cached_property
    def _limits(self) -> tuple[np.ndarray, np.ndarray]:
        lower, upper, start = self.equations.lower, self.equations.upper, self.equations.start
        size = np.abs(np.nan_to_num(start))
        span = np.where(np.isfinite(upper - lower), upper - lower, size)
        share = _INPUT_SLACK * (np.arange(len(span)) < len(self.inputs))
        # A far bound, such as 1e8 for none, says nothing of the input's size at the other.
        below, above = (
            share * np.minimum(span, np.maximum(np.abs(bound), np.maximum(size, 1.0)))
            for bound in (lower, upper)
        )
        return lower - below, upper + above

    def _solve(self, x: np.ndarray, theta: np.ndarray, **options: bool) -> tuple[np.ndarray, np.ndarray]:
        x, theta = np.asarray(x, dtype=float), np.asarray(theta, dtype=float)
        rows = (np.isfinite(x) & ~self._outside(x, 0)).all(axis=1)
        draws = (np.isfinite(theta) & ~self._outside(theta, len(self.inputs))).all(axis=1)
        try:
            parts = self._function.solve(x[rows], theta[draws], **options)
        except UnsupportedModelError as error:
            raise LimitError(str(error)) from error
        if rows.all() and draws.all():
            return parts
        values, slopes = (np.full((len(theta), len(x), *part.shape[2:]), np.nan) for part in parts)
        values[np.ix_(draws, rows)], slopes[np.ix_(draws, rows)] = parts
        return values, slopes

    def values(self, x: np.ndarray, theta: np.ndarray, xp: Algebra = NUMBERS) -> np.ndarray:
        """The outputs as (draws, points, outputs), with NaN where there is no solution within the bounds.

        With a `BlockAlgebra` they come from an initialised copy of the equations for each draw and point.
        """
        if xp.symbolic:
            return self._declare(x, theta, xp)
        if len(x) * len(theta) < _FEWEST_TO_SORT:
            return self._solve(x, theta)[0]
        # Resampled posteriors repeat draws, and tables repeat rows.
        (x, rows), (theta, draws) = (np.unique(a, axis=0, return_inverse=True) for a in (x, theta))
        return self._solve(x, theta)[0][draws.ravel()][:, rows.ravel()]

    def sensitivities(self, x: np.ndarray, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and their exact derivatives in θ as (draws, points, outputs, parameters)."""
        return self._solve(x, theta, slopes=True)

    def _declare(self, x: np.ndarray, theta: np.ndarray, xp: Algebra) -> np.ndarray:
        equations, start = self.equations, self._start.tolist()
        bounds = np.column_stack([equations.lower, equations.upper])[self._given :].tolist()
        copies, names = (range(len(theta)), range(len(x))), equations.names[self._given :]
        unknowns = xp.add("glass_box", pyo.Var(*copies, names))
        for variable, (value, pair) in zip(unknowns.values(), cycle(zip(start, bounds, strict=True))):
            variable.value, variable.bounds = value, pair
        z = objects(unknowns.values()).reshape(len(theta), len(x), len(start))
        x = xp.named("glass_box_input", x)
        p = [*x.T[:, None, :], *theta.T.astype(object)[:, :, None]]
        residuals = equations.residuals(list(np.moveaxis(z, 2, 0)), p, xp)
        rule = {
            (draw, point, name): residual == 0
            for name, copy in zip(equations.formula.results, residuals, strict=True)
            for (draw, point), residual in np.ndenumerate(copy)
        }
        rows = xp.add(
            "glass_box_equations", pyo.Constraint(*copies, list(equations.formula.results), rule=rule)
        )
        self.input_ranges.constrain(x, xp)
        initializer = EquationCopies(self, x.tolist(), np.asarray(theta).tolist(), z.tolist())
        initializer()
        xp.initializers.append(initializer)
        return initializer.outputs(rows, xp)

    def _report(self) -> list[str | pd.DataFrame]:
        return [
            f"EquationModel: {', '.join(self.inputs)} → {', '.join(self.outputs)}",
            f"{len(self._start):,} equations, with the parameters {', '.join(self.parameters)}",
        ]
