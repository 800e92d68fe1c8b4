"""Round off roots at zero, where their slopes are infinite: an empty tank, or a distance at its target."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bhmopt.dynamics.system import System
from bhmopt.expressions import Formula
from bhmopt.expressions.formula import Step
from bhmopt.expressions.rewriting import Writer, constant_at

# The rounded part, as a share of the usual size of the root's argument or of a distance. Elsewhere the
# error is its square, and a sharper corner would cost the solver many iterations.
_ROUNDED = 1e-3


class RoundedRoots:
    """Replaces xᵖ by x (x² + ε²)^((p − 1) / 2), which is odd, so that a level just below zero does no harm.

    In a cost, a sum of squares gets (x + ε)ᵖ instead, which keeps a distance convex.
    """

    def __init__(self, parameter: Callable[..., Any], system: System) -> None:
        """`parameter` is the block's method that declares one."""
        self._parameter, self.system = parameter, system
        #: Each root's argument, whether it is a distance, and the Param that is added under the root.
        self._roots: list[tuple[Formula, bool, Any]] = []

    def rounded(self, formula: Formula, *, cost: bool = False) -> Formula:
        add = Writer()
        leaves: list[Any] = []

        def round_off(step: Step, operands: Sequence[int]) -> int | None:
            if (power := _fractional_power(formula, step)) is None:
                return None
            distance = cost and _never_negative(formula, step[1])
            leaves.append(self._declare(Formula(formula.steps, {"": step[1]}).pruned(), distance))
            inside = operands[0] if distance else add("power", operands[0], add("constant", 2.0))
            inside = add("add", inside, add("leaf", len(leaves) - 1))
            root = add("power", inside, add("constant", power if distance else (power - 1) / 2))
            return root if distance else add("multiply", operands[0], root)

        return add.formula(add.copy(formula, round_off), leaves)

    def rescale(self, values: np.ndarray) -> None:
        """Suit each ε to the size of its argument over trial runs (rows, names)."""
        for argument, distance, added in self._roots:
            sizes = np.abs(self.system.evaluate(argument, self.system.hold(values))[""])
            sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
            size = float(np.median(sizes)) if len(sizes) else 1.0
            added.write(_ROUNDED**2 * (size if distance else size**2))

    def _declare(self, argument: Formula, distance: bool) -> np.ndarray:
        added = self._parameter(f"root_rounding_{len(self._roots)}", value=_ROUNDED**2)
        self._roots.append((argument, distance, added))
        return added.symbols


def _fractional_power(formula: Formula, step: Step) -> float | None:
    if step[0] == "power" and (exponent := constant_at(formula, step[2])) is not None:
        return exponent if exponent > 0 and exponent % 1 else None
    return 0.5 if step[0] == "sqrt" else None


def _never_negative(formula: Formula, position: int) -> bool:
    operation, *operands = formula.steps[position]
    if operation == "constant":
        return operands[0] >= 0
    if operation == "power":
        exponent = constant_at(formula, operands[1])
        return exponent is not None and exponent % 2 == 0
    if operation in ("add", "multiply", "divide"):
        square = operation == "multiply" and operands[0] == operands[1]
        return square or all(_never_negative(formula, operand) for operand in operands)
    return operation == "abs"
