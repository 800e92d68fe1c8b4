"""A predictor's uncertain outputs as a Pyomo block, with risk measures of them."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from pyomo.core.base.block import BlockData, ScalarBlock
from pyomo.dae import ContinuousSet

from bhmopt.checks import whole_number
from bhmopt.compile.pyomo_internals import drop_rule, init_scalar_block
from bhmopt.decisions.extensive import ExtensiveExpectation, ExtensiveForm
from bhmopt.decisions.flowsheets.wiring import Node, closed_inputs, combined, in_series, node_of, outputs_in
from bhmopt.decisions.integration import measures
from bhmopt.decisions.integration.measure import Measure
from bhmopt.decisions.integration.normals import Normals
from bhmopt.decisions.integration.selection import Assessment
from bhmopt.decisions.recourse.quantities import HOLDS, QuantityRisk
from bhmopt.decisions.recourse.risk import RecourseRisk, TailMean
from bhmopt.decisions.recourse.second_stage import Recourse, StageQuantity
from bhmopt.decisions.risk import CompactRisk, Risk
from bhmopt.decisions.source import Source, Surveys, require_predictor
from bhmopt.decisions.tracing import trace_outputs
from bhmopt.errors import ModelError, listing
from bhmopt.expressions import BlockAlgebra, Formula
from bhmopt.expressions.algebra import ancestors, is_number
from bhmopt.expressions.units import difference_unit, pint_unit, pyomo_unit
from bhmopt.predictors.base import Predictor
from bhmopt.predictors.prediction import check_level

Function = Callable[..., Any] | str | StageQuantity


class UncertainBlockData(BlockData):
    """One set of inputs, and the risk measures declared on its outputs.

    A measure takes an output's name, or a function whose arguments are named after outputs and
    which may use the model's own Vars and Params. It returns a named Expression.
    """

    wiring: Node
    _shared: Normals | None

    def output(self, name: str) -> Any:
        """An output with all its uncertainty, for another block's `inputs` or for `UncertainBlock.of`."""
        signature = self.source.predictor.signature
        if not isinstance(name, str) or name not in signature.outputs:
            raise ModelError(f"{name!r} is not an output. The outputs are {listing(signature.outputs)}.")
        if self.quantities:
            return self.quantities[name]
        label, unit = f"output_{signature.outputs.index(name) + 1}", signature.units.get(name)
        if self.component(label) is None:
            # A Param with no value, so that no solver can take it for a number.
            self.add_component(label, pyo.Param(mutable=True, units=unit and pyomo_unit(unit), doc=name))
            self.component(label).stream = self.wiring, signature.outputs.index(name)
        return self.component(label)

    def close_loop(self, inputs: Mapping[str, Any]) -> None:
        """Make a recycle: replace some inputs by expressions that hold outputs of blocks downstream.

        ```
        m.reactor.close_loop({"c": m.fresh + 0.5 * m.separator.output("y")})
        ```

        Call it before declaring any measure on this block or downstream of it.

        Args:
            inputs: The new expression for each input that the recycle enters, by name.
        """
        blocks = [self, *self.model().block_data_objects()]
        uncertain = (block for block in dict.fromkeys(blocks) if isinstance(block, UncertainBlockData))
        affected = [block for block in uncertain if block.wiring.follows(self.wiring)]
        for block in affected:
            if block.risks or block.quantities or block.extensive or hasattr(block, "second_stage"):
                raise ModelError(
                    f"'{block.name}' was built on the open loop. Call close_loop before any measure, "
                    f"recourse or UncertainBlock.of that depends on '{self.name}', and use the compact form."
                )
        self.wiring.inputs = closed_inputs(self.wiring, inputs)
        for block in affected:
            block._connect(block.wiring, Surveys(), None)

    def expectation(self, function: Function | Recourse) -> Any:
        """E f(y), or the expected cost of a `recourse`."""
        if isinstance(function, Recourse):
            return self._declare(TailMean(measures.VALUE, 0.0), function.sense * function.units, function)
        formula, units = self._trace(function, "expectation")
        return self._declare(measures.Expectation(formula), units, function)

    def mean(self, output: Function) -> Any:
        """The mean of an output."""
        formula, units = self._trace(output, "mean")
        return self._declare(measures.Mean(formula), units, output)

    def std(self, output: Function) -> Any:
        """The standard deviation of an output, from parameters, discrepancy and noise together."""
        formula, units = self._trace(output, "std")
        units = units if is_number(units) else pyomo_unit(difference_unit(pint_unit(units)))
        return self._declare(measures.Std(formula), units, output)

    def quantile(self, function: Function | Recourse, *, level: float) -> Any:
        """The value that f(y) stays at or below with probability `level`. Use it in chance constraints."""
        check_level(level)
        function = function.cost() if isinstance(function, Recourse) else function
        formula, units = self._trace(function, "quantile")
        return self._declare(measures.Quantile(formula, level), units, function)

    def cvar(self, function: Function | Recourse, *, level: float, tail: str = "upper") -> Any:
        """The mean of the highest 1 − `level` of f(y) or, with `tail="lower"`, of the lowest."""
        check_level(level)
        if tail not in ("upper", "lower"):
            raise ModelError(f'tail must be "upper", for costs, or "lower", for profits, not {tail!r}.')
        if isinstance(function, Recourse):
            if (tail == "upper") != (function.sense > 0):
                raise ModelError(
                    'The CVaR of a recourse is that of its bad tail: "upper" for a cost, and "lower" for a '
                    "profit, which needs recourse(rule, sense=pyo.maximize)."
                )
            return self._declare(TailMean(measures.VALUE, level), function.sense * function.units, function)
        formula, units = self._trace(function, "cvar")
        if tail == "lower":
            formula, units = formula.then("multiply", -1.0), -units
        return self._declare(measures.CVaR(formula, level), units, function)

    def probability(self, condition: Callable[..., Any] | StageQuantity) -> Any:
        """The probability of an inequality, or of several joined by `pyo.land` and `pyo.lor`."""
        if isinstance(condition, Recourse):
            raise _needs_quantity("probability")
        if isinstance(condition, StageQuantity):
            if not condition.is_condition:
                raise ModelError(
                    "probability needs an inequality, such as stage.quantity(lambda b: b.x <= 1)."
                )
            return self._declare(measures.Probability(HOLDS), 1, condition)
        role = "the function given to probability"
        formula, _ = trace_outputs(condition, self.source.predictor.signature, role)
        formula.margin(role=role)
        return self._declare(measures.Probability(formula), 1, condition)

    def recourse(
        self,
        rule: Callable[..., Any],
        *,
        sense: Any = pyo.minimize,
        scenarios: int | None = None,
        sample: int | None = None,
    ) -> Recourse:
        """A second stage, decided once the outputs are known. Give the result to `expectation` or `cvar`.

        Args:
            rule: `rule(block, <outputs by name>)` declares one scenario's variables, constraints and units on
                `block`, and returns its cost. It may use the model's own Vars and Params. It runs once, and
                the block is then copied for each scenario.
            sense: `pyo.maximize` if the rule returns a profit.
            scenarios: How many sub-blocks to start with: by default 24 for one output, and 64 for more.
                Refinement adds some.
            sample: How many points the scenarios are chosen from and judged on: by default 257 for one
                output, and 1,024 for more.
        """
        if sense not in (pyo.minimize, pyo.maximize):
            raise ModelError(f"sense must be pyo.minimize or pyo.maximize, not {sense!r}.")
        self._require_additive("recourse")
        with self._declaring():
            block = BlockAlgebra(self).add("second_stage", pyo.Block())
            return Recourse(self, block, rule, int(sense), scenarios, sample)

    def check(self) -> pd.DataFrame:
        """Compare each measure with the whole posterior at the current point.

        `error` is relative to the value or, for a probability, to the risk. `ok` says that it is
        within 0.1% (1% of the risk), that the slopes agree too, and that a sample of the predictor does.
        """
        self.require_unscaled()
        found = {risk: risk.assess() for risk in self.risks.values()}
        for risk, each in found.items():
            judged = each.whole_posterior, each.scale
            if isinstance(risk, CompactRisk) and not risk.selection.sampled(*judged).agrees:
                found[risk] = replace(each, settled=False)
        return assessment_table(found)

    def refine(self) -> None:
        """Choose the scenarios again, in place, so that they are exact at the current point."""
        self.require_unscaled()
        try:
            for risk in self.risks.values():
                risk.match_here()
                risk.rebuild()
        except BaseException:
            self.recover()
            raise

    def recover(self) -> None:
        """After an interrupt, leave every measure whole: as it was, or rebuilt."""
        for risk in self.risks.values():
            risk.install()
        self.initialize()

    def require_unscaled(self) -> None:
        if self._is_scaled() and not self._declared_scaled:
            raise ModelError(
                f"core.scale_model has changed what the inputs of '{self.name}' mean. Use bo.solve, "
                "check and refine on the unscaled model: bhmopt_ipopt honours its scaling_factor Suffix."
            )

    def initialize(self, *_: Any, **__: Any) -> None:
        """Set the block's own variables from the current inputs. IDAES's arguments are ignored."""
        for part in (self.extensive, self._shared and self._shared.xp, *self.risks.values()):
            if part:
                part.initialize()

    def every_member(self) -> Normals:
        """The expressions of a predictor with few members, which all measures share."""
        if self._shared is None:
            self.members = pyo.Block()
            rows = np.arange(len(self.source.weights))
            self._shared = self.source.expressions(rows, self.source.weights, BlockAlgebra(self.members))
            self._shared.xp.initialize()
        return self._shared

    def _connect(self, node: Node, surveys: Surveys, extensive: Any) -> None:
        self.wiring, self._declared_scaled = node, self._is_scaled()
        # Entries of an indexed block can share surveys only if they share the predictor.
        self.source = Source(*in_series(node), node.noise, surveys if node.is_plain else Surveys())
        #: For a block over several: each output, as an expression of the other blocks' outputs.
        self.quantities: dict[str, Any] = {}
        self.risks: dict[str, Risk] = {}
        self._shared = None
        self.extensive = ExtensiveForm(self, *extensive) if extensive else None

    def _is_scaled(self) -> bool:
        return any(hasattr(block, "component_scaling_factor_map") for block in ancestors(self))

    @contextmanager
    def _declaring(self) -> Iterator[None]:
        """A declaration that fails, or is interrupted, leaves no components."""
        self.require_unscaled()
        before, shared, risks = set(self.component_map()), self._shared, dict(self.risks)
        try:
            yield
        except BaseException:
            self._shared, self.risks = shared, risks
            for name in set(self.component_map()) - before:
                self.del_component(name)
            raise

    def _trace(self, function: Function, method: str) -> tuple[Formula, Any]:
        if isinstance(function, Recourse):
            raise _needs_quantity(method)
        if isinstance(function, StageQuantity):
            formula, units = HOLDS if function.is_condition else measures.VALUE, function.units
        else:
            role = f"the function given to {method}"
            formula, units = trace_outputs(function, self.source.predictor.signature, role)
        if formula.is_condition():
            raise ModelError(
                f"The function given to {method} returns a comparison. Use probability for that."
            )
        return formula, units

    def _declare(self, measure: Measure, factor: Any, function: Any) -> Any:
        quantity = function if isinstance(function, StageQuantity) else None
        recourse = function if isinstance(function, Recourse) else quantity and quantity.recourse
        if recourse and recourse.owner is not self:
            raise ModelError(f"This recourse belongs to '{recourse.owner.name}', not to '{self.name}'.")
        key = recourse, quantity, _identity(measure, factor)
        for risk in self.risks.values():
            if (risk.recourse, risk.quantity, _identity(risk.measure, risk.factor)) == key:
                risk.initialize()
                return risk.expression
        name = f"{measure.name}_{1 + sum(risk.measure.name == measure.name for risk in self.risks.values())}"
        with self._declaring():
            if recourse:
                kind = QuantityRisk if quantity else RecourseRisk
                self.risks[name] = kind(self, name, factor, measure, function)
            elif self.extensive and isinstance(measure, measures.Expectation):
                self.risks[name] = ExtensiveExpectation(self, name, factor, measure)
            else:
                self._require_additive(measure.name)
                self.risks[name] = CompactRisk(self, name, factor, measure)
        return self.risks[name].expression

    def _require_additive(self, wanted: str) -> None:
        if self.extensive and not self.extensive.is_additive:
            raise ModelError(f"With combine=, the extensive form offers expectation and mean, not {wanted}.")


def _needs_quantity(method: str) -> ModelError:
    return ModelError(
        f"A recourse goes into expectation or cvar, or quantile. For {method}, give one of its quantities, "
        "such as stage.quantity(lambda b: b.bought)."
    )


def _identity(measure: Measure, factor: Any) -> Hashable:
    return measure.identity, str(factor), tuple(map(id, measure.formula.leaves))


def assessment_table(assessments: Mapping[Risk, Assessment]) -> pd.DataFrame:
    rows = {
        risk.expression.name: (
            pyo.value(risk.factor) * found.whole_posterior,
            pyo.value(risk.factor) * found.in_model,
            found.error,
            float(np.linalg.norm(found.noise)),
            risk.scenarios,
            found.settled,
        )
        for risk, found in assessments.items()
    }
    columns = ["whole_posterior", "in_model", "error", "monte_carlo_error", "scenarios", "ok"]
    return pd.DataFrame(list(rows.values()), index=list(rows), columns=columns)


def _connect_entry(
    node: Callable, inputs: Any, surveys: Surveys, extensive: Any, block: UncertainBlockData, *index: Any
) -> None:
    indexed = block.parent_component().is_indexed()
    block._connect(node(inputs(*index) if indexed and callable(inputs) else inputs), surveys, extensive)


class UncertainBlock(pyo.Block):
    """The outputs of `predictor` at `inputs`, for use in objectives and constraints.

    ```
    m.shot = bo.UncertainBlock(hybrid, inputs={"v0": m.v0, "psi": m.psi})
    m.miss = pyo.Objective(expr=m.shot.expectation(lambda y: abs(y - 100)))
    ```

    Args:
        predictor: Any learned model.
        inputs: A Var, expression or number for each input, by name. With `index`, a function of the index.
            An expression may hold another block's `output`. For a recycle, give a function of this block's
            own outputs, by name, or call `close_loop`.
        index: A Pyomo Set, for one block at each of its members.
        noise: Whether the outputs are the next observation, or the underlying response.
        formulation: "compact" uses closed forms on a few weighted scenarios. "extensive" is the paper's:
            every posterior sample with every Gauss–Hermite node, and slack variables for absolute values,
            which are right only where the solver pushes them down.
        nodes: The number of nodes of the extensive form.
        combine: The extensive form's y = f(eta, delta); their sum by default.
    """

    _ComponentDataClass = UncertainBlockData
    _quantities: dict[str, Any] | None = None

    def __new__(cls, *_: Any, index: Any = None, **__: Any) -> Any:
        if cls is not UncertainBlock:
            return object.__new__(cls)
        return object.__new__(ScalarUncertainBlock if index is None else IndexedUncertainBlock)

    def __init__(
        self,
        predictor: Predictor,
        inputs: Mapping[str, Any] | Callable[..., Mapping[str, Any]],
        *,
        index: Any = None,
        noise: bool = True,
        formulation: str = "compact",
        nodes: int = 10,
        combine: Callable[..., Any] | None = None,
    ) -> None:
        require_predictor(predictor, "UncertainBlock")
        if formulation not in ("compact", "extensive"):
            raise ModelError(f'formulation must be "compact" or "extensive", not {formulation!r}.')
        if formulation == "compact" and (combine is not None or nodes != 10):
            raise ModelError('nodes and combine belong to formulation="extensive".')
        whole_number(nodes, "nodes", least=1, most=200)
        node = partial(node_of, predictor, noise=noise)
        if index is None:
            # Checked now, so that a mistake leaves nothing half built on the user's model.
            node(inputs)
        extensive = (nodes, combine) if formulation == "extensive" else None
        rule = partial(_connect_entry, node, inputs, Surveys(), extensive)
        pyo.Block.__init__(self, *(() if index is None else (index,)), rule=rule)

    @classmethod
    def of(cls, **quantities: Any) -> Any:
        """A block whose outputs are these expressions of other blocks' outputs and the model's Vars.

        ```
        m.day = bo.UncertainBlock.of(total=sum(m.hour[h].output("y") for h in m.hours))
        ```
        """
        predictor, inputs = combined(quantities)
        block = UncertainBlock(predictor, dict(zip(predictor.inputs, inputs, strict=True)))
        block._quantities = quantities
        return block

    def construct(self, data: Any = None) -> None:
        try:
            super().construct(data)
        except ModelError:
            if self.parent_block() is not None:
                self.parent_block().del_component(self)
            raise
        if self._quantities:
            block = self[None]
            block.quantities = self._quantities
            block.wiring.joins = tuple(y for each in self._quantities.values() for y in outputs_in(each))
        # The rule is kept only to serve new points of a ContinuousSet.
        if not (self.is_indexed() and any(s.ctype is ContinuousSet for s in self.index_set().subsets())):
            drop_rule(self)


class ScalarUncertainBlock(UncertainBlockData, UncertainBlock):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        init_scalar_block(self, partial(UncertainBlock.__init__, self, *arguments, **options))

    display = ScalarBlock.display


class IndexedUncertainBlock(UncertainBlock):
    def check(self) -> pd.DataFrame:
        """`check` of every entry."""
        return pd.concat([block.check() for block in self.values()])

    def refine(self) -> None:
        """`refine` every entry."""
        for block in self.values():
            block.refine()

    def initialize(self, *_: Any, **__: Any) -> None:
        """`initialize` every entry."""
        for block in self.values():
            block.initialize()
