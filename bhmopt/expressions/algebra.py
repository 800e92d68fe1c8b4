"""Two namespaces with NumPy's names: one computes numbers, the other builds Pyomo expressions.

Code that takes one as `xp`, and otherwise uses arithmetic and broadcasting, serves both. Pyomo
expressions travel in arrays of dtype object. Compare with `xp.less_equal`, not with `<=`.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import MonomialTermExpression, ProductExpression, SumExpression
from scipy.special import ndtr

from bhmopt.compile.functions.calls import as_array
from bhmopt.compile.translation.operators import UNARY_FUNCTIONS
from bhmopt.expressions.shared import PartVariable, SharedPart, SharedParts, shortened

Algebra = Any
_SCALARS = (float, int, np.number, np.bool_)

# 2Φ(z) − 1 as a chain x → f(c·x), with the factors c fitted. Every link is odd and increasing, the
# arctan keeps the chain bounded, and z appears once, which matters to Pyomo's expression walkers.
_CDF_CHAIN = (
    ("arcsinh", 0.1244998486539),
    ("sinh", 4.08372010469),
    ("arcsinh", 0.414289834064),
    ("sinh", 0.6629694228076),
    ("arctan", 0.141121209418),
    ("sinh", 27.55497435915),
    ("arcsinh", 0.9002302788197),
    ("tanh", 1.632192648929),
)


def objects(items: Iterable[Any]) -> np.ndarray:
    """A vector of Pyomo expressions or numbers. `np.array` would look inside Pyomo components."""
    return np.fromiter(items, dtype=object)


def assign(variables: Iterable[Any], values: Any) -> None:
    """Set each Var to its value, within its bounds or not."""
    for variable, value in zip(variables, np.ravel(values).tolist(), strict=True):
        variable.set_value(value, skip_validation=True)


def ancestors(component: Any) -> Iterator[Any]:
    """The blocks that hold `component`, innermost first."""
    while (component := component.parent_block()) is not None:
        yield component


def leaves_of(*expressions: Any, into_measures: bool = False) -> Iterator[Any]:
    """The numbers, units, Vars and Params in `expressions`. By default a risk measure is one leaf."""
    stack = list(reversed(expressions))
    seen = {}
    while stack:
        node = stack.pop()
        if is_number(node):
            yield node
        elif id(node) not in seen and not isinstance(node, str):  # An external function may take text.
            seen[id(node)] = node
            if node.__class__ is PartVariable:
                stack.append(node.definition)
            elif node.is_expression_type() and (into_measures or not hasattr(node, "risk")):
                stack += reversed(node.args)
            else:
                yield node


def is_number(value: Any) -> bool:
    """Whether `value` is a plain scalar, and not an array or a Pyomo object."""
    return isinstance(value, _SCALARS)


def is_expression(value: Any) -> bool:
    """Whether `value` is one Pyomo expression, Var or Param, and not an indexed component."""
    return hasattr(value, "is_expression_type") and not value.is_indexed()


def symbol(name: str | None = None, units: Any = None) -> Any:
    """A Var of no model, to trace a function with."""
    variable = pyo.Var(name=name, units=units)
    variable.construct()
    return variable


def is_zero(value: Any) -> bool:
    return is_number(value) and value == 0


def times(a: Any, b: Any) -> Any:
    """A product that does no work, and leaves no term, for a constant 0 or 1."""
    if is_number(a) and a in (0, 1):
        return b if a else 0.0
    if is_number(b) and b in (0, 1):
        return a if b else 0.0
    return a * b


def plus(*terms: Any) -> Any:
    """A sum that does no work for a constant 0."""
    first, *others = [term for term in terms if not is_zero(term)] or [0.0]
    return sum(others, first)


def maximum(first: Any, *others: Any) -> Any:
    """The largest argument. Unlike Python's `max`, it works on Pyomo expressions and on arrays."""
    return reduce(lambda a, b: _algebra_of(a, b).maximum(a, b), others, first)


def minimum(first: Any, *others: Any) -> Any:
    """The smallest argument. Unlike Python's `min`, it works on Pyomo expressions and on arrays."""
    return reduce(lambda a, b: _algebra_of(a, b).minimum(a, b), others, first)


def _algebra_of(*values: Any) -> Algebra:
    return BlockAlgebra if any(hasattr(value, "is_expression_type") for value in values) else np


class _Numbers:
    """NumPy, and the few functions that only matter when building a block."""

    symbolic = False
    normal_cdf = staticmethod(ndtr)

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    def __reduce__(self) -> str:
        return "NUMBERS"

    def named(self, label: str, values: Any) -> Any:
        return values

    lifted = named


NUMBERS: Algebra = _Numbers()


def _elementwise(function: Callable[..., Any], arity: int = 1) -> Any:
    on_arrays = np.frompyfunc(function, arity, 1)

    def apply(*arguments: Any) -> Any:
        if not any(isinstance(argument, np.ndarray) for argument in arguments):
            return function(*arguments)
        return on_arrays(*map(as_array, arguments))

    return staticmethod(apply)


def _where(condition: Any, then: Any, otherwise: Any) -> Any:
    if is_number(condition):
        return then if condition else otherwise
    return pyo.Expr_if(IF=condition, THEN=then, ELSE=otherwise)


def _indicator(condition: Any) -> Any:
    return _where(condition, 1.0, 0.0)


def _term_maker(value: Any) -> Callable[[tuple[float, Any]], Any]:
    """What builds coefficient · value. Pyomo's own operator takes several times as long to find that out."""
    if is_number(value) or not value.is_potentially_variable():
        return lambda pair: pair[0] * pair[1]
    return MonomialTermExpression if value.is_variable_type() else ProductExpression


def _total(terms: Iterable[Any]) -> Any:
    constant, parts = 0.0, []
    for term in terms:
        if isinstance(term, _SCALARS):
            constant += float(term)
        else:
            parts.append(term)
    if constant or not parts:
        parts.append(constant)
    return parts[0] if len(parts) == 1 else SumExpression(parts)


class BlockAlgebra:
    """Builds Pyomo expressions, and declares on `block` the components that they need."""

    symbolic = True

    if TYPE_CHECKING:  # each of UNARY_FUNCTIONS is added below

        def __getattr__(self, name: str) -> Any: ...

    abs = _elementwise(operator.abs)
    less = _elementwise(operator.lt, 2)
    less_equal = _elementwise(operator.le, 2)
    equal = _elementwise(operator.eq, 2)
    where = _elementwise(_where, 3)
    maximum = _elementwise(lambda a, b: _where(b <= a, a, b), 2)
    minimum = _elementwise(lambda a, b: _where(a <= b, a, b), 2)
    _product = _elementwise(times, 2)
    # Solvers take no logical nodes, so these stay comparisons.
    logical_and = _elementwise(lambda a, b: _where(a, _indicator(b), 0.0) >= 0.5, 2)
    logical_or = _elementwise(lambda a, b: _where(a, 1.0, _indicator(b)) >= 0.5, 2)
    logical_not = _elementwise(lambda a: _indicator(a) <= 0.5)

    def __init__(self, block: Any) -> None:
        self.block = block
        #: Each sets the variables that it owns from the current inputs. They must pickle.
        self.initializers: list[Callable[[], None]] = []

    def initialize(self) -> None:
        """Give every variable declared through this algebra the value that the current inputs imply."""
        for initializer in self.initializers:
            initializer()

    def add(self, label: str, component: Any) -> Any:
        """Declare `component` on the block, as `label` or, if that is taken, `label_2` and so on."""
        name, count = label, 1
        while hasattr(self.block, name):
            count += 1
            name = f"{label}_{count}"
        self.block.add_component(name, component)
        return component

    def named(self, label: str, values: Any) -> Any:
        """Wrap `values` in named Expressions, so that a solver computes each only once."""
        return self._replace(values, lambda bodies: self.add(label, SharedParts.of(bodies)))

    def lifted(self, label: str, values: Any) -> Any:
        """Replace `values` by initialised variables, each tied to its expression by an equality."""
        return self._replace(values, lambda found: self._variables(label, found))

    @staticmethod
    def sum(values: np.ndarray, axis: int = -1) -> Any:
        rows = np.moveaxis(values, axis, -1)
        count = math.prod(rows.shape[:-1])
        totals = objects(map(_total, rows.reshape(count, rows.shape[-1]).tolist()))
        return totals.reshape(rows.shape[:-1])[()]

    @classmethod
    def matmul(cls, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """`left @ right` for arrays of two or more dimensions. Zero coefficients leave no term."""
        rows, columns = left[..., :, None, :], np.swapaxes(right, -1, -2)[..., None, :, :]
        if (left.dtype == object) == (right.dtype == object):
            return cls.sum(cls._product(rows, columns))
        values, coefficients = (rows, columns) if left.dtype == object else (columns, rows)
        makers = objects(map(_term_maker, values.flat)).reshape(values.shape)
        parts = np.broadcast_arrays(makers, coefficients.astype(float), values)
        lists = (part.reshape(math.prod(part.shape[:-1]), part.shape[-1]).tolist() for part in parts)
        sums = objects(
            _total([make((c, value)) for make, c, value in zip(*row, strict=True) if c])
            for row in zip(*lists, strict=True)
        )
        return sums.reshape(parts[0].shape[:-1])

    def normal_cdf(self, z: Any) -> Any:
        """Φ(z) from Pyomo's functions, which lack erf: monotone, and within 1e-7."""
        for function, factor in _CDF_CHAIN:
            z = getattr(self, function)(factor * z)
        return self.named("normal_cdf", 0.5 + 0.5 * z)

    @staticmethod
    def _replace(values: Any, declare: Callable[[list[Any]], Any]) -> Any:
        array = as_array(values)
        flat = objects(array.ravel().tolist())
        compound = [
            position
            for position, value in enumerate(flat)
            if not isinstance(value, (*_SCALARS, SharedPart))
            and value.is_expression_type()
            and not value.is_named_expression_type()
        ]
        if compound:
            flat[compound] = objects(declare(flat[compound].tolist()).values())
        return flat.reshape(array.shape)[()]

    def _variables(self, label: str, bodies: list[Any]) -> Any:
        shortened(bodies)
        variables = self.add(label, pyo.Var(range(len(bodies)), initialize=0.0))
        equations = {position: variables[position] == body for position, body in enumerate(bodies)}
        self.add(f"{label}_definition", pyo.Constraint(range(len(bodies)), rule=equations))
        self.initializers.append(partial(_evaluate_into, list(variables.values()), bodies))
        self.initializers[-1]()
        return variables


for _name in set(UNARY_FUNCTIONS) - {"abs"}:
    setattr(BlockAlgebra, _name, _elementwise(getattr(pyo, _name.replace("arc", "a"))))


def _evaluate_into(variables: list[Any], bodies: list[Any]) -> None:
    for variable, body in zip(variables, bodies, strict=True):
        # An input with no value yet leaves the variable as it is.
        if (value := body(exception=False)) is not None:
            variable.set_value(value, skip_validation=True)
