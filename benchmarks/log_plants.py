"""Eight measured plants, each with rough physics, and the rows that train and test it.

The files are under a folder that you give. docs/identification.md names their public sources.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from scipy import stats

import bhmopt as bo
from models import tclab


@dataclass(frozen=True)
class Case:
    name: str
    system: bo.System
    #: For `bo.identify`.
    options: dict
    train: pd.DataFrame
    test: pd.DataFrame
    #: The first rows of each test run, which may be read and are not scored.
    warm_up: int


def around(guesses: dict, log_sd: float = 1.0) -> dict:
    return {name: stats.lognorm(log_sd, scale=guess) for name, guess in guesses.items()}


def records(file: Path, columns: list[str]) -> list[pd.DataFrame]:
    return [rows[columns].reset_index(drop=True) for _, rows in pd.read_csv(file).groupby("record")]


def tanks(folder: Path) -> Iterator[Case]:
    """logs/tanks.csv: record, u, y. The tanks overflow, and the model's do not."""

    def rates(upper, lower, u, drain, transfer, outlet, pump):
        return {
            "upper": pump * u - drain * pyo.sqrt(upper),
            "lower": transfer * pyo.sqrt(upper) - outlet * pyo.sqrt(lower),
        }

    guesses = dict.fromkeys(["drain", "transfer", "outlet", "pump"], 0.05)
    system = bo.System(
        rates,
        states={"upper": (0, None), "lower": (0, None)},
        inputs={"u": (0.4, 6.5)},
        parameters=guesses,
        measurements=lambda lower: {"y": lower},
        dt=4,
        continuous=True,
    )
    options = {"priors": around(guesses), "initial": {"upper": (0.5, 10)}}
    estimation, validation = records(folder / "logs/tanks.csv", ["u", "y"])
    yield Case("Tanks", system, options, estimation, validation, 50)
    yield Case("Tanks, swapped", system, options, validation, estimation, 50)


def drive(folder: Path) -> Iterator[Case]:
    """logs/drive.csv: record, force, y, every 10 ms."""

    def rates(speed, force, mass, viscous, dry, bias):
        friction = viscous * speed + dry * pyo.tanh(speed / 0.005)
        return {"position": speed, "speed": (force - friction - bias) / mass}

    guesses = {"mass": 80, "viscous": 150, "dry": 15}
    system = bo.System(
        rates,
        states={"position": None, "speed": None},
        inputs={"force": (-350, 350)},
        parameters=guesses | {"bias": 0},
        measurements=lambda position: {"y": position},
        dt=0.01,
        continuous=True,
    )
    options = {
        "priors": around(guesses) | {"bias": stats.norm(0, 5)},
        "initial": {"speed": stats.norm(0, 0.02)},
    }
    yield Case("Drive", system, options, *records(folder / "logs/drive.csv", ["force", "y"]), 20)


def dryer(folder: Path) -> Iterator[Case]:
    """logs/dryer.csv: u, y."""

    def rates(air, probe, u, gain, warming, response, bias):
        return {"air": (gain * u + bias - air) / warming, "probe": (air - probe) / response}

    guesses = {"gain": 1, "warming": 5, "response": 2}
    system = bo.System(
        rates,
        states={"air": None, "probe": None},
        inputs={"u": (3, 7)},
        parameters=guesses | {"bias": 0},
        measurements=lambda probe: {"y": probe},
        delays={"u": 2},
        dt=1,
        continuous=True,
    )
    options = {"priors": around(guesses) | {"bias": stats.norm(0, 2)}, "initial": {"air": (3, 7)}}
    log = pd.read_csv(folder / "logs/dryer.csv")
    yield Case("Dryer", system, options, log[:500], log[480:], 20)
    yield Case("Dryer, swapped", system, options, log[500:], log[:500], 20)


def lamp(folder: Path) -> Iterator[Case]:
    """logs/lamp.csv: time, volts, y. The model does not radiate."""

    def rates(plate, frame, volts, gain, loss, exchange, slow, room):
        excess = plate - frame
        return {"plate": gain * volts**2 - loss * (plate - room) - exchange * excess, "frame": slow * excess}

    guesses = {"gain": 0.05, "loss": 0.01, "exchange": 0.01, "slow": 0.005}
    system = bo.System(
        rates,
        states={"plate": None, "frame": None},
        inputs={"volts": (0, 10)},
        parameters=guesses | {"room": 25},
        measurements=lambda plate: {"y": plate},
        dt=2,
        continuous=True,
    )
    priors = around(guesses) | {"room": stats.norm(25, 20)}
    options = {"priors": priors, "initial": {"frame": (80, 160)}, "time": "time"}
    log = pd.read_csv(folder / "logs/lamp.csv")
    for rows in (400, 500, 650):
        yield Case(f"Lamp, {rows} rows", system, options, log[:rows], log, rows)


def building(folder: Path) -> Iterator[Case]:
    """logs/building.csv: Ph, Ta, Ti, hourly. The model has no sun or occupants. Five days are predicted."""

    def rates(air, wall, heater, Ph, Ta, Ci, Ce, Ch, Rie, Rea, Rih):
        heating = (heater - air) / Rih
        inner_loss = (air - wall) / Rie
        outer_loss = (wall - Ta) / Rea
        return {
            "air": (heating - inner_loss) / Ci,
            "wall": (inner_loss - outer_loss) / Ce,
            "heater": (Ph - heating) / Ch,
        }

    guesses = {"Ci": 100, "Ce": 300, "Ch": 5, "Rie": 0.1, "Rea": 0.5, "Rih": 0.5}
    system = bo.System(
        rates,
        states={"air": None, "wall": None, "heater": None},
        inputs={"Ph": (0, 160), "Ta": (-5, 20)},
        parameters=guesses,
        measurements=lambda air: {"Ti": air},
        dt=1,
        continuous=True,
    )
    options = {"priors": around(guesses), "initial": {"wall": (12, 20), "heater": (10, 25)}}
    log = pd.read_csv(folder / "logs/building.csv")
    for weeks in (2, 3, 4):
        rows = weeks * 7 * 24
        yield Case(f"Building, {weeks} weeks", system, options, log[:rows], log[: rows + 5 * 24], rows)


def cell(folder: Path) -> Iterator[Case]:
    """logs/cell.csv: run, time, amps, y; and logs/cell_open_circuit.csv: charge, volts. Nothing diffuses."""
    curve = pd.read_csv(folder / "logs/cell_open_circuit.csv")
    polynomial = np.polyfit(curve["charge"], curve["volts"], 7)[::-1].tolist()

    def rates(polarisation, amps, R1, relaxation, capacity):
        return {"charge": -amps / (60 * capacity), "polarisation": (R1 * amps - polarisation) / relaxation}

    def voltage(charge, polarisation, amps, R0):
        open_circuit = sum(factor * charge**power for power, factor in enumerate(polynomial))
        return {"y": open_circuit - polarisation - R0 * amps}

    guesses = {"R0": 0.025, "R1": 0.02, "relaxation": 2}
    system = bo.System(
        rates,
        states={"charge": None, "polarisation": None},
        inputs={"amps": (0, 10)},
        parameters=guesses | {"capacity": 5},
        measurements=voltage,
        dt=0.5,
        continuous=True,
    )
    priors = around(guesses) | around({"capacity": 5}, 0.1)
    options = {"priors": priors, "initial": {"charge": 1, "polarisation": 0}, "time": "time", "runs": "run"}
    log = pd.read_csv(folder / "logs/cell.csv")
    for current, test in log.groupby("run"):
        yield Case(f"Cell, {current}", system, options, log.drop(test.index), test, 1)


def pelts(folder: Path) -> Iterator[Case]:
    """logs/pelts.csv: Year, Hare, Lynx."""

    def rates(Hare, Lynx, birth, eaten, death, fed):
        return {"Hare": (birth - eaten * Lynx) * Hare, "Lynx": (fed * Hare - death) * Lynx}

    guesses = {"birth": 0.7, "eaten": 0.04, "death": 0.7, "fed": 0.04}
    system = bo.System(
        rates, states={"Hare": (0, None), "Lynx": (0, None)}, parameters=guesses, dt=1, continuous=True
    )
    options = {"priors": around(guesses, 0.7), "time": "Year"}
    log = pd.read_csv(folder / "logs/pelts.csv")
    for years in (11, 14, 17):
        yield Case(f"Pelts, {years} years", system, options, log[:years], log, years)


def heater(folder: Path) -> Iterator[Case]:
    """tclab/twelve_runs_5s.csv: run, time, Q1, T1, ambient. A run's name ends in the number of its repeat."""
    log = pd.read_csv(folder / "tclab/twelve_runs_5s.csv")
    fitted = {f"repeat {repeat}": log["run"].str.endswith(repeat) for repeat in "123"}
    fitted["one run"] = log["run"] == log["run"][0]
    for name, train in fitted.items():
        yield Case(f"TCLab, {name}", tclab.system(), tclab.OPTIONS, log[train], log[~train], 1)
