"""Round off roots at zero, where their slopes are infinite: an empty tank, or a distance at its target."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bhmopt.dynamics.system import System
from bhmopt.expressions import Formula
from bhmopt.expressions.formula import SOURCES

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
        steps: list[tuple[Any, ...]] = []
        moved, leaves = list[int](), []

        def add(*step: Any) -> int:
            steps.append(step)
            return len(steps) - 1

        for operation, *operands in formula.steps:
            if (power := _fractional_power(formula, operation, operands)) is None:
                moved.append(
                    add(operation, *(operands if operation in SOURCES else [moved[k] for k in operands]))
                )
                continue
            distance, base = cost and _never_negative(formula, operands[0]), moved[operands[0]]
            leaves.append(self._declare(Formula(formula.steps, {"": operands[0]}).pruned(), distance))
            inside = base if distance else add("power", base, add("constant", 2.0))
            inside = add("add", inside, add("leaf", len(leaves) - 1))
            root = add("power", inside, add("constant", power if distance else (power - 1) / 2))
            moved.append(root if distance else add("multiply", base, root))
        return Formula(tuple(steps), {name: moved[k] for name, k in formula.results.items()}, tuple(leaves))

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


def _fractional_power(formula: Formula, operation: str, operands: list[Any]) -> float | None:
    if operation == "power" and (exponent := formula.steps[operands[1]])[0] == "constant":
        return exponent[1] if exponent[1] > 0 and exponent[1] % 1 else None
    return 0.5 if operation == "sqrt" else None


def _never_negative(formula: Formula, position: int) -> bool:
    operation, *operands = formula.steps[position]
    if operation == "constant":
        return operands[0] >= 0
    if operation == "power":
        exponent = formula.steps[operands[1]]
        return exponent[0] == "constant" and exponent[1] % 2 == 0
    if operation in ("add", "multiply", "divide"):
        square = operation == "multiply" and operands[0] == operands[1]
        return square or all(_never_negative(formula, operand) for operand in operands)
    return operation == "abs"
