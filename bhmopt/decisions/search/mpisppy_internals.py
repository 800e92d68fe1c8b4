"""Every private name of mpi-sppy that bhmopt relies on."""

from typing import Any


def set_probability(scenario: Any, probability: float) -> None:
    scenario._mpisppy_probability = probability


def iterations_made(hedging: Any) -> int:
    return hedging._PHIter
