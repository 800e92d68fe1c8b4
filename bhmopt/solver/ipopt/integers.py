"""Choose the integer variables by branch and bound, with Ipopt at each node.

Ipopt's optimum bounds a node only if the model is convex there. Other nodes are not discarded but doubted:
once the usual search has ended, they are split and solved from new starts for as long as that pays.
"""

import heapq
from itertools import count, cycle

import numpy as np

from bhmopt.solver.ipopt.relaxations import FAR, Node, Relaxations
from bhmopt.solver.ipopt.solution import DIVERGED, NO_DESIGN, NODE_FAILED, NONE_FOUND, Run

_GAP = 1e-7  # the relative gain that Ipopt's tolerance can still tell from none
_PATIENCE = 15  # solves in doubted nodes without a gain, for each integer variable
_STARTS = 5  # for one doubted design


class IntegerSearch:
    """One search, which overlooks gains below the share `gap` of the objective."""

    def __init__(self, relaxations: Relaxations, *, gap: float, loud: bool) -> None:
        self._relaxations = relaxations
        self._integers = relaxations.integers
        self._gap = max(gap, _GAP)
        self._loud = loud
        self._open: list[tuple[float, int, Node]] = []  # a heap, by value
        self._order = count()
        self._doubted: list[Node] = []
        # Doubts are taken up in turn where the value is best, and where the box is largest.
        self._priorities = cycle([lambda node: (node.starts, node.value), lambda node: node.depth])
        self._has_false_bounds = False  # whether a part of a box has beaten the whole
        self._fruitless = 0  # solves that no bound called for, since the last better design
        self._best: Node | None = None
        self._cutoff = np.inf
        self._fenced = np.zeros_like(self._integers)  # the integers that were given the bound `FAR`
        # Pseudo-costs: the sums and the numbers of the objective's rises for a unit step down, and up.
        self._rises, self._trials = np.zeros((2, 2, len(self._integers)))

    def run(self) -> Run:
        """The best design, or else the rounded relaxed solution, with a status that says what is known."""
        relaxations = self._relaxations
        origin = Node(relaxations.box, relaxations.start, -np.inf)
        box = relaxations.narrowed(origin.box)
        # Even where no design can exist, the relaxed problem shows which constraints are in the way.
        root = relaxations.solve(origin.box if box is None else box, origin)
        status = NO_DESIGN if box is None else self._search(root)
        note = f"The search over integers solved {relaxations.solves} subproblems."
        if self._best is None:
            run = root.run._replace(x=np.where(self._integers, root.run.x.round() + 0.0, root.run.x))
        else:
            run = self._best.run if status == DIVERGED else relaxations.last_solve(self._best)
        if status is None and (self._doubted or self._has_false_bounds):
            note += " Not all were convex and solved, so this is a local optimum: a better design may exist."
        elif status is None:
            note += " This design is the best if the model is convex."
        elif status == NO_DESIGN and relaxations.has_sampled:
            note += " None exists if the constraints are convex."
        elif status == NO_DESIGN:
            note += " None exists."
        return run._replace(status=status or run.status, iterations=relaxations.iterations, note=note)

    def _search(self, root: Node) -> str | None:
        """The status, unless the search ends with an optimum."""
        start = self._relaxations.start
        if not self._is_design(root) and (start.x == start.x.round())[self._integers].all():
            self._try_design(Node(root.box, start, root.value))
        dive = self._file([root])
        while not self._is_unbounded():
            if not (dive or self._open or (self._is_patient() and self._waiting())):
                if any(node.failed and node.value < self._cutoff for node in self._doubted):
                    return NODE_FAILED
                return None if self._best else NONE_FOUND if self._doubted else NO_DESIGN
            if limit := self._relaxations.limit_reached():
                return limit
            if dive or self._open:
                dive = self._expand(dive or heapq.heappop(self._open)[-1])
            else:
                dive = self._revisit()
        return DIVERGED

    def _is_unbounded(self) -> bool:
        """Whether a design has run off by itself, or has followed a relaxation that did."""
        run = self._best.run if self._best else self._relaxations.start
        return run.status == DIVERGED or bool(self._best and (np.abs(run.x[self._fenced]) > FAR / 2).any())

    def _is_patient(self) -> bool:
        """Doubts get as many solves as the rest of the search, or more if that is small or has no design."""
        others = self._relaxations.solves - self._fruitless
        least = _PATIENCE * int(self._integers.sum()) * (1 if self._best else _STARTS)
        return self._fruitless < max(others, least)

    def _waiting(self) -> list[Node]:
        return [node for node in self._doubted if node.starts < _STARTS]

    def _splittable(self, node: Node) -> np.ndarray:
        return np.flatnonzero(self._integers & (node.box[0] < node.box[1]))

    def _is_design(self, node: Node) -> bool:
        return not len(self._splittable(node))

    def _file(self, nodes: list[Node]) -> Node | None:
        """Put each node where it belongs. The best one that is worth splitting is returned, for a dive."""
        for node in filter(self._is_design, nodes):
            self._offer(node)
        dive = None
        for node in sorted(nodes, key=lambda node: node.value):
            if self._is_design(node) or node.value >= self._cutoff:
                self._set_aside(node)
            elif dive is None:
                dive = node
            else:
                heapq.heappush(self._open, (node.value, next(self._order), node))
        return dive

    def _set_aside(self, node: Node) -> None:
        if not self._relaxations.is_bound(node):
            self._doubted.append(node)

    def _offer(self, design: Node) -> None:
        """Keep a design if it is the best so far."""
        if self._is_unbounded():
            return
        if design.run.status == DIVERGED:
            self._best = design
        elif not design.failed and design.value < (self._best.value if self._best else np.inf):
            if design.value < self._cutoff:
                self._fruitless = 0
            self._best = design
            self._cutoff = design.value - self._gap * abs(design.value) - _GAP * self._relaxations.unit / 10
            if self._loud:
                print(f"Subproblem {self._relaxations.solves} gives a better design: {design.value:.8g}")

    def _try_design(self, node: Node) -> None:
        """Solve with the integers fixed at the whole numbers nearest to the node's point."""
        rounded = np.clip(node.run.x, *node.box).round()
        box = self._relaxations.narrowed(np.where(self._integers, rounded, node.box))
        if box is not None:
            self._offer(self._relaxations.solve(box, node))

    def _expand(self, node: Node) -> Node | None:
        """Split a node, unless a design has made that needless. Returns the child to dive into."""
        if node.value < self._cutoff and node.failed and self._is_patient():
            return self._split_blindly(node)
        if node.value < self._cutoff and not node.failed:
            if len(candidates := self._relaxations.fractional(node)):
                return self._file(self._best_children(node, candidates))
            self._try_design(node)
            if node.value < self._cutoff:
                # The design is worse than it promised, as when a big-M makes much of a tiny fraction.
                places = self._splittable(node)
                distances = np.abs(node.run.x - node.run.x.round())[places]
                return self._file(self._children(node, places[distances.argmax()]))
        self._set_aside(node)
        return None

    def _best_children(self, node: Node, candidates: np.ndarray) -> list[Node]:
        """Split where the objective should rise most on both sides. Each variable is tried out once first."""
        tried = {}
        for i in candidates[~self._trials[:, candidates].any(axis=0)]:
            tried[i] = children = self._children(node, i)
            if sum(child.value < self._cutoff for child in children) < 2 or self._relaxations.limit_reached():
                return children
        fractions = node.run.x[candidates] % 1
        rates = self._rises[:, candidates] / np.maximum(self._trials[:, candidates], 1)
        # With the floor, one side still counts where the other does not rise, and the fraction where neither.
        rises = (rates + 1e-6 * (rates.max() or 1.0)) * [fractions, 1 - fractions]
        chosen = candidates[rises.prod(axis=0).argmax()]
        return tried.get(chosen) or self._children(node, chosen)

    def _children(self, node: Node, i: int, *, afresh: bool = False) -> list[Node]:
        """Split the box between the whole numbers on either side of variable i, and solve both parts."""
        x = node.run.x[i]
        below = np.clip(np.floor(x), node.box[0, i], node.box[1, i] - 1)
        children = []
        for side, bound in enumerate((below, below + 1)):
            box = node.box.copy()
            box[1 - side, i] = bound
            if (narrowed := self._relaxations.narrowed(box)) is None:
                continue
            child = self._relaxations.solve(narrowed, node, afresh=afresh)
            children.append(child)
            noise = 10 * _GAP * (self._relaxations.unit + abs(child.value))
            self._has_false_bounds |= child.value + noise < node.value
            if child.value < min(node.value, self._cutoff) and np.isinf(narrowed[:, i]).any():
                # On a flat tail each split gains a little more, and only a design ends the dive.
                self._try_design(child)
            value = min(child.value, self._cutoff)
            if not (afresh or node.failed) and bound != x and value < np.inf:
                self._rises[side, i] += max(value - node.value, 0.0) / abs(bound - x)
                self._trials[side, i] += 1
        return children

    def _split_blindly(self, node: Node, *, afresh: bool = False) -> Node | None:
        """Split a node whose solution is no guide."""
        relaxations = self._relaxations
        solves = relaxations.solves
        endless = self._integers & np.isinf(node.box)
        fenced = np.where(endless, [[-FAR], [FAR]], node.box)
        if node.run.status == DIVERGED and endless.any() and (fenced[0] <= fenced[1]).all():
            self._fenced |= endless.any(axis=0)
            children = [relaxations.solve(fenced, Node(fenced, relaxations.start, node.value))]
        else:
            children = self._children(node, relaxations.rng.choice(self._splittable(node)), afresh=afresh)
        self._fruitless += relaxations.solves - solves
        return self._file(children)

    def _revisit(self) -> Node | None:
        """Look again at one doubted node, from a random start."""
        node = min(self._waiting(), key=next(self._priorities))
        self._doubted.remove(node)
        if not self._is_design(node):
            return self._split_blindly(node, afresh=True)
        self._fruitless += 1
        again = self._relaxations.solve(node.box, node, afresh=True)
        kept = again if not again.failed and (node.failed or again.value < node.value) else node
        kept.starts = node.starts + 1
        kept.depth = again.depth
        return self._file([kept])
