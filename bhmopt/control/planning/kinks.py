"""Find the kinks of a cost that a smooth solver can be spared: abs and maximum, where they add to it."""

from bhmopt.expressions import Formula

#: A coefficient and the formula that it multiplies.
Piece = tuple[float, Formula]


def split_kinks(cost: Formula) -> tuple[list[Piece], list[tuple[Piece, Piece]]]:
    """Write `cost` as Σ smooth + Σ max(first, second), and return the smooth terms and the pairs."""
    steps = cost.steps

    def piece(coefficient: float, position: int) -> Piece:
        return coefficient, Formula(steps, {"": position}).pruned()

    smooth, pairs = [], []
    for coefficient, position in cost.summands():
        operation, *operands = steps[position]
        # bo.maximum(a, b) is recorded as where(b ≤ a, a, b), and bo.minimum as where(a ≤ b, a, b).
        ordered = operands[:0:-1] if coefficient > 0 else operands[1:]
        if operation == "abs" and coefficient > 0:
            pairs.append((piece(coefficient, operands[0]), piece(-coefficient, operands[0])))
        elif operation == "where" and steps[operands[0]] == ("less_equal", *ordered):
            pairs.append((piece(coefficient, operands[1]), piece(coefficient, operands[2])))
        else:
            smooth.append(piece(coefficient, position))
    return smooth, pairs
