"""The stopwatch and the table that every benchmark shares."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any


def seconds(
    work: Callable[[], Any],
    *,
    repeats: int = 5,
    warm_up: bool = True,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """Median time of `work`: wall time, unless `clock` is another."""
    if warm_up:
        work()
    times = []
    for _ in range(repeats):
        start = clock()
        work()
        times.append(clock() - start)
    return statistics.median(times)


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a Markdown table, with floats to three figures."""
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{float(f'{cell:.3g}'):g}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |", flush=True)
    print()
