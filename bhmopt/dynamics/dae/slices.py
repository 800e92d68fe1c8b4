"""What an expression says at one time, whichever time that is."""

from collections.abc import Collection, Sequence
from typing import Any

from pyomo.core.expr import ExternalFunctionExpression
from pyomo.dae import Integral

from bhmopt.compile.functions.calls import read_call
from bhmopt.compile.pyomo_internals import declared_bounds, given_lower, given_upper
from bhmopt.dynamics.dae.clock import Clock, Path
from bhmopt.dynamics.dae.times import Times
from bhmopt.errors import ModelError
from bhmopt.physics.equation_reader import _Reader, bounds_of

IF_IT_VARIES = (
    "Name whatever varies as an input or a parameter, or add a state whose rate is 1 to stand for the time."
)


class Slices(_Reader):
    """Records each Var and Param under its path, so that copies at different times are the same step."""

    def __init__(self, clock: Clock, times: Times, given: Sequence[Any]) -> None:
        super().__init__([])
        self.clock, self.times = clock, times
        self.named = {clock.locate(data)[0] for data in given}
        self.now: Any = None
        #: The conditions that do not hold at every time, each with what it is about.
        self.left_out: dict[str, str] = {}
        self._constant: dict[Path, bool] = {}
        self._leaves: dict[int, tuple[list[Any], Any]] = {}
        self._products: dict[int, tuple[float, int | None]] = {}

    def move_to(self, when: Any) -> None:
        if when != self.now:
            self.now = when
            self.seen = {}

    def record_at(self, expression: Any, when: Any) -> int:
        self.move_to(when)
        return self.record(expression)

    def is_constant(self, data: Any) -> bool:
        """Whether `data` has no name in the system, and is a Param or is fixed throughout."""
        path, when = self.clock.locate(data)
        if path not in self._constant:
            timed = when is not None and data.is_variable_type()
            always = self._is_fixed_throughout(data) if timed else data.is_fixed()
            self._constant[path] = always and path not in self.named
        return self._constant[path]

    def unknowns(self, expression: Any) -> list[Any]:
        """The Vars and Params that `expression` reads and that are not constant."""
        return [leaf for leaf in self.leaves_of(expression) if _is_data(leaf) and not self.is_constant(leaf)]

    def is_set(self, expression: Any) -> bool:
        """Whether each named Expression in it has been given a value."""
        return all(leaf is not None for leaf in self.leaves_of(expression))

    def leaves_of(self, expression: Any) -> list[Any]:
        """Each number, Var, Param and named expression in `expression`, once."""
        if id(expression) not in self._leaves:
            nodes, stack = {}, [expression]
            while stack:
                if id(node := stack.pop()) not in nodes:
                    nodes[id(node)] = node
                    stack += node.args if _is_inner(node) else ()
            kept = [node for node in nodes.values() if not _is_inner(node) or node.is_named_expression_type()]
            self._leaves[id(expression)] = kept, expression
        return self._leaves[id(expression)][0]

    def moments(self, expression: Any) -> set[Any]:
        """The times that `expression` is about. An integral is about all, and a fixed end is a number."""
        for named in filter(_is_inner, self.leaves_of(expression)):
            integral = named.parent_component()
            if isinstance(integral, Integral) and integral.get_continuousset() is self.clock.time:
                return {*self.times.own, *self.times.added}
        timed = [data for data in self.unknowns(expression) if self.clock.locate(data)[1] is not None]
        free = [data for data in timed if not self._is_fixed_end(data)]
        return {self.clock.locate(data)[1] for data in free or timed}

    def sides(self, constraint: Any, when: Any) -> dict[tuple[Any, ...], Any]:
        """Each residual or margin of `constraint`, under a key that a scaling factor does not change."""
        lower, body, upper = constraint.to_bounded_expression()
        factor, core = self._factored(self.record_at(body, when))
        sides = {}
        for sign, bound in ((-1, None if constraint.equality else lower), (1, upper)):
            if bound is not None:
                size, rest = self._factored(self.record_at(bound, when))
                sense = 0 if constraint.equality else sign if factor > 0 else -sign
                limit = float(f"{size / (factor or 1):.12g}")  # the division rounds
                sides[sense, core, rest, limit] = body - bound if sign > 0 else bound - body
        return sides

    def lasting_bounds(self, variable: Any, side: int) -> Sequence[Any]:
        """The `bounds_of` a variable between the ends. One that is only at an end is a condition there."""
        self.move_to(None)
        copies = self.clock.copies(variable)
        holding: dict[tuple[int, ...], list[Any]] = {}
        for when, copy in copies.items():
            if when not in self.times.gaps(copy):
                holding.setdefault(tuple(map(self.record, bounds_of(copy, side))), []).append(when)
        between = [times for times in holding.values() if self.times.added.intersection(times)]
        if len(holding) > 1 and len(self.times.own) == 2 and len(between) == 1:
            ends = [copies[when] for when in self.times.ends & copies.keys()]
            if all(self._is_as_declared(copy, side) for copy in ends):
                return bounds_of(copies[between[0][0]], side)
        # Bounds that are set after the Var is declared are only at the own times.
        lasting = [times for times in holding.values() if len(holding) == 1 or self.times.throughout(times)]
        for times in between:
            own = set(times) - self.times.added
            if own and own >= set(self.times.own[1:-1]):
                lasting.append(times)
        if len(between) > 1 or not lasting:
            raise ModelError(
                f"The {('lower', 'upper')[side]} bound of {self.clock.label(variable)!r} changes with time. "
                "Declare the Var with the bound that lasts, and set another only at the first or the last "
                "time. Or make the bound a mutable Param, and name that as a parameter."
            )
        return bounds_of(copies[lasting[0][0]], side)

    def note_ends(self, variable: Any, side: int, lasting: Sequence[Any]) -> None:
        """Note a bound at an end that is not among the `lasting` ones, and a fixed last value."""
        for when, copy in self.clock.copies(variable).items():
            if when in self.times.ends:
                if set(map(self.record, bounds_of(copy, side))) - set(map(self.record, lasting)):
                    self.leave_out(f"the {('lower', 'upper')[side]} bound of {copy.name}", {when})
                if when == self.times.own[-1] and copy.is_fixed() and not self._is_fixed_throughout(copy):
                    self.leave_out(f"the fixed value of {copy.name}", {when})

    def leave_out(self, label: str, times: Collection[Any]) -> None:
        self.left_out[label] = "end" if self.times.own[-1] in times else "start"

    def _is_fixed_throughout(self, data: Any) -> bool:
        return self.times.throughout(
            [when for when, copy in self.clock.copies(data).items() if copy.is_fixed()]
        )

    def _is_as_declared(self, variable: Any, side: int) -> bool:
        rule = declared_bounds(variable.parent_component())
        if rule is None or self.clock.position(variable.parent_component()) is None:
            return False
        declared = rule(variable.parent_block(), variable.index())[side]
        present = (given_lower, given_upper)[side](variable)
        return len({None if bound is None else self.record(bound) for bound in (declared, present)}) == 1

    def _factored(self, step: int) -> tuple[float, int | None]:
        """`step` as a number times another step."""
        if step in self.numbers:
            return self.numbers[step], None
        return self._products.get(step, (1.0, step))

    def _add(self, *step: Any) -> int:
        position = super()._add(*step)
        if step[0] == "multiply" and position not in step[1:]:
            (a, left), (b, right) = map(self._factored, step[1:])
            if left is None or right is None:
                self._products[position] = a * b, left if right is None else right
        return position

    def _is_fixed_end(self, data: Any) -> bool:
        return data.is_fixed() and self.clock.locate(data)[1] in self.times.ends

    def _source(self, node: Any) -> int:
        if not _is_data(node):
            return super()._source(node)
        when = self.clock.locate(node)[1]
        constant = self.is_constant(node)
        fixed_end = not constant and when != self.now and self.now is not None and self._is_fixed_end(node)
        number = constant if when is None else fixed_end
        if number and node(exception=False) is not None:
            return self._add("constant", float(node()))
        return self._variable(node)

    def _variable(self, data: Any) -> int:
        return self._add("argument", self.clock.locate(data)[0])


class SliceReader(Slices):
    """Records what holds at every time, with the `given` as its first arguments."""

    def __init__(self, clock: Clock, times: Times, given: Sequence[Any]) -> None:
        super().__init__(clock, times, given)
        self.positions: dict[Path, int] = {}
        for data in given:
            self.position(data)

    def position(self, data: Any) -> int:
        """The argument that stands for `data` at every time."""
        if (path := self.clock.locate(data)[0]) not in self.positions:
            copies = self.clock.copies(data)
            if path not in self.named:
                self.refuse_fixed_in_part(data)
                if not data.is_continuous():
                    raise ModelError(f"The Var {self.clock.label(data)!r} is discrete. Fix it at every time.")
            self.positions[path] = len(self.labels)
            self._declare(copies.get(self.times.own[-1], data))
        return self.positions[path]

    def argument(self, position: int) -> int:
        return self._add("argument", str(position))

    def margin(self, position: int, side: int, bound: int) -> int:
        """By how much the argument at `position` passes the lower (0) or upper (1) `bound`, a step."""
        larger, smaller = (self.argument(position), bound) if side else (bound, self.argument(position))
        return self._add("add", larger, self._add("negative", smaller))

    def refuse_fixed_in_part(self, data: Any) -> None:
        for when, copy in self.clock.copies(data).items():
            if copy.is_fixed() and when in self.times.own[1:-1]:
                raise ModelError(
                    f"{copy.name!r} is fixed, though that variable is a state or is free at other times. "
                    "Free it between the first and the last time, or name it as an input or a parameter."
                )

    def _variable(self, data: Any) -> int:
        if not self.is_constant(data):
            return self.argument(self.position(data))
        fixed = [copy for copy in self.clock.copies(data).values() if copy.is_fixed()]
        values = {copy(exception=False) for copy in fixed} - {None}
        label = self.clock.label(data)
        if not values:
            raise ModelError(f"{label!r} is a Param or is fixed, but has no value. Give it one in build.")
        if len(values) > 1:
            raise ModelError(f"{self.role} reads {label!r}, which changes with time. {IF_IT_VARIES}")
        return self._add("constant", float(values.pop()))

    def _branch(self, node: Any, operands: list[int]) -> int:
        # The equations are rearranged as plain arithmetic, which IDAES's cube and cubic roots are.
        if isinstance(node, ExternalFunctionExpression) and not isinstance(read_call(node)[0], str):
            raise ModelError(
                f"{self.role} calls the external function {node.getname()!r}, which a System cannot hold. "
                "Write it with Pyomo's own functions."
            )
        return super()._branch(node, operands)


def _is_inner(node: Any) -> bool:
    return hasattr(node, "is_expression_type") and node.is_expression_type()


def _is_data(node: Any) -> bool:
    """Whether `node` is a Var, or a Param that the expression holds by name."""
    return hasattr(node, "parent_component") and (node.is_variable_type() or node.is_parameter_type())
