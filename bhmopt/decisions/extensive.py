"""The stochastic program of Wang, Eugene and Dowling as they print it: every sample with every node."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bhmopt.calibration.hybrid import HybridModel
from bhmopt.decisions.integration.measure import Measure
from bhmopt.decisions.integration.selection import Assessment
from bhmopt.decisions.risk import Formulation, Risk
from bhmopt.decisions.source import current_point, current_values
from bhmopt.errors import LimitError, ModelError
from bhmopt.expressions import NUMBERS, BlockAlgebra, Formula, objects
from bhmopt.expressions.algebra import assign
from bhmopt.numerics.quadrature import gauss_hermite

MAX_SCENARIOS = 500_000


class ExtensiveForm:
    """Declares on `block`, for samples s and Gauss–Hermite nodes j:

    delta[j] = μ(x) + √2 z[j] σ(x),   eta[s] = η(x, θ[s]),   y[s, j] = f(eta[s], delta[j]).
    """

    def __init__(self, block: Any, nodes: int, combine: Callable[..., Any] | None) -> None:
        self.block, self.source = block, block.source
        hybrid = self.source.predictor.unwrapped()[0]
        self.discrepancy: Any = hybrid.shared_discrepancy if isinstance(hybrid, HybridModel) else None
        if self.discrepancy is None or len(hybrid.outputs) > 1:
            raise ModelError(
                'formulation="extensive" needs a hybrid model with one output, and one discrepancy that all '
                'draws share, as method="sequential" gives. The default formulation takes any predictor.'
            )
        if len(self.source.weights) * nodes > MAX_SCENARIOS:
            raise LimitError(
                f"{len(self.source.weights):,} samples × {nodes} nodes is over the extensive form's limit of "
                f"{MAX_SCENARIOS:,} scenarios. Use fewer draws, or the default formulation."
            )
        self.is_additive = combine is None
        default = (lambda a, b: a * pyo.exp(b)) if hybrid.signature.log_outputs else (lambda a, b: a + b)
        self.combine = Formula.trace(
            lambda eta, delta: (combine or default)(eta, delta), ["eta", "delta"], role="combine"
        )
        self.scores, self.node_weights = gauss_hermite(nodes)
        self._declare()
        self.initialize()

    def _declare(self) -> None:
        b, source = self.block, self.source
        self.xp = xp = BlockAlgebra(b)
        b.samples, b.nodes = pyo.RangeSet(0, len(source.weights) - 1), pyo.RangeSet(0, len(self.scores) - 1)
        b.sample_weight = pyo.Param(b.samples, initialize=dict(enumerate(source.weights.tolist())))
        b.node = pyo.Param(b.nodes, initialize=dict(enumerate((self.scores / math.sqrt(2)).tolist())))
        weights = self.node_weights * math.sqrt(math.pi)
        b.node_weight = pyo.Param(b.nodes, initialize=dict(enumerate(weights.tolist())))
        b.gp_mean, b.gp_std = pyo.Var(), pyo.Var()
        b.delta, b.eta, b.y = pyo.Var(b.nodes), pyo.Var(b.samples), pyo.Var(b.samples, b.nodes)
        mean, std, eta = self._parts(objects(source.inputs)[None], xp)
        b.gp_mean_equation = pyo.Constraint(expr=b.gp_mean == mean)
        b.gp_std_equation = pyo.Constraint(expr=b.gp_std == std)
        delta = {j: b.delta[j] == b.gp_mean + math.sqrt(2) * b.node[j] * b.gp_std for j in b.nodes}
        b.delta_equation = pyo.Constraint(b.nodes, rule=delta)
        b.eta_equation = pyo.Constraint(b.samples, rule={s: b.eta[s] == eta[s] for s in b.samples})
        combined = self._combined(objects(b.eta.values()), objects(b.delta.values()), xp)
        b.y_equation = self.equations(objects(b.y.values()), combined)

    def equations(self, left: np.ndarray, right: np.ndarray) -> Any:
        sides = zip(self.block.y, left.flat, right.flat, strict=True)
        return pyo.Constraint(self.block.samples, self.block.nodes, rule={key: a == b for key, a, b in sides})

    def _parts(self, x: np.ndarray, xp: Any) -> tuple[Any, Any, np.ndarray]:
        hybrid, fixed = self.source.predictor.unwrapped()
        values = dict(zip(self.source.predictor.inputs, x[0], strict=True)) | fixed
        x = objects(values[name] for name in hybrid.inputs).astype(x.dtype)[None]
        gp = self.discrepancy.gaussians(x[:, : len(self.discrepancy.inputs)], None, xp)
        eta = hybrid.glass_box_values(x, np.arange(len(self.source.weights)), xp)[:, 0, 0]
        return gp.mean.item(), xp.sqrt(gp.covariance(self.source.noise).item() + 1e-60), eta

    def _combined(self, eta: np.ndarray, delta: np.ndarray, xp: Any) -> np.ndarray:
        values = self.combine.evaluate({"eta": eta[:, None], "delta": delta[None, :]}, xp)[""]
        return np.broadcast_to(values, (len(eta), len(delta))).ravel()

    def numbers(self) -> dict[str, np.ndarray]:
        """The variables' values at the current inputs, by name."""
        x = current_point(self.source.inputs, *self.source.ranges())
        mean, std, eta = self._parts(x[None], NUMBERS)
        delta = mean + std * self.scores
        y = self._combined(eta, delta, NUMBERS)
        return {"gp_mean": mean, "gp_std": std, "delta": delta, "eta": eta, "y": y}

    def initialize(self) -> None:
        self.xp.initialize()
        for name, values in self.numbers().items():
            assign(self.block.component(name).values(), values)


class ExtensiveExpectation(Risk):
    """E u(y) = Σ w[s] w[j] u[s, j] / √π, where each |g| that u adds becomes u⁺ + u⁻ with g = u⁺ − u⁻."""

    def __init__(self, owner: Any, name: str, factor: Any, measure: Measure) -> None:
        super().__init__(owner, name, factor, measure)
        formula = measure.formula
        self.form, self.xp = owner.extensive, BlockAlgebra(self.new_block())
        self.slacks: list[tuple[Formula, Any, Any]] = []
        y, leaves = objects(owner.y.values()), [objects([leaf]) for leaf in formula.leaves]

        def on_scenarios(part: Formula) -> Any:
            return part.evaluate(dict.fromkeys(part.arguments, y), self.xp, leaves)[""]

        utility = 0.0
        for weight, position in formula.summands():
            operation, *operands = formula.steps[position]
            term = formula.part(position)
            if operation != "abs" or not term.arguments:
                utility = utility + weight * on_scenarios(term)
                continue
            inside = formula.part(operands[0])
            plus, minus = (
                self.xp.add(label, pyo.Var(owner.samples, owner.nodes, within=pyo.NonNegativeReals))
                for label in ("u_plus", "u_minus")
            )
            above, below = objects(plus.values()), objects(minus.values())
            self.xp.add("slack_equation", self.form.equations(on_scenarios(inside), above - below))
            self.slacks.append((inside, plus, minus))
            utility = utility + weight * (above + below)
        self.u = self.xp.add("u", pyo.Var(owner.samples, owner.nodes))
        self.xp.add("u_equation", self.form.equations(objects(self.u.values()), utility))
        total = pyo.quicksum(owner.sample_weight[s] * owner.node_weight[j] * self.u[s, j] for s, j in self.u)
        self.formulation = Formulation(self.xp.block, self.formula(total / math.sqrt(math.pi)))
        self.install()
        self.initialize()

    @property
    def scenarios(self) -> int:
        return len(self.u)

    def initialize(self) -> None:
        for inside, plus, minus in self.slacks:
            values = self._numbers(inside)
            assign(plus.values(), np.maximum(values, 0))
            assign(minus.values(), np.maximum(-values, 0))
        assign(self.u.values(), self._numbers(self.measure.formula))

    def value(self) -> float:
        return float(self.form.source.weights @ self._by_sample(self._numbers(self.measure.formula)))

    def assess(self) -> Assessment:
        weights, by_sample = self.form.source.weights, self._by_sample(self._numbers(self.measure.formula))
        value, in_model = weights @ by_sample, weights @ self._by_sample(current_values([*self.u.values()]))
        scale = float(weights @ np.abs(by_sample)) + 1e-300
        error = float(abs(in_model - value) / scale)
        noise = weights * (by_sample - value)
        return Assessment(float(value), float(in_model), error, error < self.measure.tolerance, noise, scale)

    def _numbers(self, formula: Formula) -> np.ndarray:
        leaves = np.nan_to_num(current_values(formula.leaves))
        return formula.evaluate(dict.fromkeys(formula.arguments, self.form.numbers()["y"]), leaves=leaves)[""]

    def _by_sample(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, len(self.form.scores)) @ self.form.node_weights
