"""Put stepped inputs on their levels by branch and bound, earliest decision first.

The first move is the one that counts, and each solve starts from its parent's, so a plan is soon at hand.
"""

import math
import time
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from bhmopt.control.actuators import followed, nearest_inputs, stepped
from bhmopt.control.planning.block import TreeBlock
from bhmopt.solver.attempts import AttemptLog
from bhmopt.solver.ipopt.bundled import SUCCESS
from bhmopt.solver.repeated.parametric import OUT_OF_TIME

#: The solves that the searches of one step may take.
MOST_SOLVES = 2000
#: In a model that is not convex a bound may be false. Up to this many plans are then all tried.
MOST_ENUMERATED = 256
_ON_LEVEL = 1e-6  # of an input's range
_TIE = 1e-6  # of the objective, in which the cost's range is 10


class _Solution(NamedTuple):
    objective: float
    #: Whether it holds every limit.
    safe: bool
    inputs: np.ndarray
    snapshot: Any


class _Node(NamedTuple):
    """The plans whose inputs are within `box` (2, decisions, inputs). None is better than `parent`."""

    box: np.ndarray
    parent: _Solution


class LevelSearch:
    """One search, which takes half of the time and of the `solves` that are left, in case another follows."""

    def __init__(self, block: TreeBlock, solver: Any, deadline: float, solves: int) -> None:
        self._block, self._solver, self._system, self._deadline = block, solver, block.system, deadline
        self._columns = stepped(block.system)
        self._levels = [np.array(values) for values in block.system.levels.values()]
        limits = np.array([block.system.bounds(block.system.inputs, row) for row in block.parameters.read()])
        self._whole = limits[block.tree.stage[block.decisions]].swapaxes(0, 1)
        #: The decisions before a batch's end.
        self._counted = slice(int(np.sum(block.tree.stage < block.steps)))
        self._ranges = np.ptp(self._whole[:, 0, self._columns], axis=0)
        self._halfway = (time.perf_counter() + deadline) / 2
        self._most = solves / 2
        self._status = SUCCESS
        self._best: _Solution | None = None
        self.solves, self.attempts = 0, AttemptLog()
        #: Whether it was stopped while a better plan might remain.
        self.cut_short = False

    def run(self) -> str:
        """Leave the best plan in the block, and return the solver's status."""
        last = self._block.inputs.read()
        if (root := self._solved(self._whole)) is None:
            return self._status
        for guess in () if self._best else (last, root.inputs):
            guess = followed(self._system, guess, self._block.tree.parent[self._block.decisions], None)
            self._visit(_Node(self._fixed(guess[self._counted, self._columns]), root))
        self._search(root)
        choices = self._levels * self._counted.stop
        if math.prod(map(len, choices)) <= MOST_ENUMERATED and not self._solver.seems_convex():
            for plan in product(*choices):
                self._visit(_Node(self._fixed(np.reshape(plan, (self._counted.stop, -1))), root))
        self._solver.restore((self._best or root).snapshot)
        self._block.level_bounds.write(self._whole[..., self._columns])
        if self._status == OUT_OF_TIME and not self._is_safe():
            return OUT_OF_TIME
        if self._best is None:
            return "'no plan found with every stepped input on a level'"
        self._block.inputs.write(self._rounded(self._best.inputs))
        return SUCCESS

    def _search(self, root: _Solution) -> None:
        nodes = children = self._split(self._whole, root)
        while (nodes := [node for node in nodes if self._promises(node.parent)]) and not self.cut_short:
            safe = [k for k, node in enumerate(nodes) if node.parent.safe]
            if safe and not self._is_safe() and self.solves < self._most / 2:
                # A plan that holds the limits comes first, so turn back from each dead end.
                node = nodes.pop(safe[-1])
            elif children:
                node = nodes.pop()
            else:
                node = nodes.pop(int(np.argmin([node.parent.objective for node in nodes])))
            children = self._split(node.box, self._visit(node))
            nodes += children

    def _split(self, box: np.ndarray, solution: _Solution | None) -> list[_Node]:
        """The two sides of the earliest input that is between levels, the nearer one last."""
        if solution is None or not self._promises(solution):
            return []
        decision, k = np.argwhere(self._between(box, solution))[0]
        column, levels = self._columns[k], self._levels[k]
        value = solution.inputs[decision, column]
        below, above = levels[levels < value][-1], levels[levels > value][0]
        lower, upper = _Node(box.copy(), solution), _Node(box.copy(), solution)
        lower.box[1, decision, column] = below
        upper.box[0, decision, column] = above
        return [upper, lower] if value - below < above - value else [lower, upper]

    def _visit(self, node: _Node) -> _Solution | None:
        late = self._status == OUT_OF_TIME or (self._is_safe() and time.perf_counter() > self._halfway)
        self.cut_short = late or self.solves >= self._most * (1 if self._best else 2)
        # The solver would take far longer to find that a node has no plan.
        if self.cut_short or self._breaks_rate_limit(node.box) or self._breaks_hard_limit(node):
            return None
        self._solver.restore(node.parent.snapshot)
        return self._solved(node.box)

    def _solved(self, box: np.ndarray) -> _Solution | None:
        """The best plan in `box` if inputs may lie between levels. It is kept if it is the best on levels."""
        block, solver = self._block, self._solver
        block.level_bounds.write(box[..., self._columns])
        self._status = solver.solve(self._deadline)
        self.solves += 1
        self.attempts += solver.attempts
        if self._status != SUCCESS:
            self.cut_short = self._status == OUT_OF_TIME
            return None
        solution = _Solution(
            solver.objective(), not any(block.penalties()), block.inputs.read(), solver.snapshot()
        )
        if self._promises(solution) and not self._between(box, solution).any():
            self._best = solution
        return solution

    def _is_safe(self) -> bool:
        return self._best is not None and self._best.safe

    def _promises(self, solution: _Solution) -> bool:
        return self._best is None or solution.objective < self._best.objective - _TIE

    def _between(self, box: np.ndarray, solution: _Solution) -> np.ndarray:
        """Whether each stepped input (decisions, stepped inputs) is between two levels of its box."""
        inputs = solution.inputs.clip(*box)
        distances = np.abs(inputs - self._rounded(inputs))[self._counted][:, self._columns]
        return distances > _ON_LEVEL * self._ranges

    def _rounded(self, inputs: np.ndarray) -> np.ndarray:
        return nearest_inputs(self._system, inputs, -np.inf, np.inf)

    def _fixed(self, levels: np.ndarray) -> np.ndarray:
        box = self._whole.copy()
        box[:, self._counted, self._columns] = levels
        return box

    def _breaks_rate_limit(self, box: np.ndarray) -> bool:
        block = self._block
        earlier = box[:, block.tree.parent[block.decisions]]
        earlier[:, 0] = block.previous_inputs.read()
        moves = np.maximum(box[0] - earlier[1], earlier[0] - box[1]) / (1 + _ON_LEVEL)
        return bool((moves > block.largest_moves.read()[block.tree.stage[block.decisions]]).any())

    def _breaks_hard_limit(self, node: _Node) -> bool:
        """Whether the tangent of a constraint on the inputs shows that `node` cannot meet it."""
        block, goals = self._block, self._block.goals
        if not goals.hard:
            return False
        values = block.read()[block.decisions]
        values[:, self._system.input_columns] = inputs = node.parent.inputs.clip(*node.box)
        slopes = goals.gradients(values)[:, goals.hard, self._system.input_columns]
        falls = np.nan_to_num(slopes * (node.box - inputs)[:, :, None]).min(axis=0).sum(axis=2)
        least = goals.excesses(values)[:, goals.hard] + falls
        return bool((least > _ON_LEVEL * np.abs(slopes[..., self._columns]) @ self._ranges).any())
