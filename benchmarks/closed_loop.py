"""Whether learning pays in closed loop, and what a step costs.

python -m benchmarks.closed_loop [reactor tanks extractor column fed_batch building neutraliser predictors]

The share is (nominal − bhmopt) / (nominal − informed), of the mean cost of three runs. The nominal controller
is offset-free MPC on the wrong model, and the informed one has the true equations. Both get, in hindsight,
the least back-off that breaks no limit. bhmopt gets the wrong model and a log, and chooses its own margins.
"""

import sys

import numpy as np

import bhmopt as bo
from benchmarks.closed_loop_peers import Simulator, array, called, informed_peer, offset_free_peer
from benchmarks.closed_loop_plants import PLANTS
from benchmarks.timing import print_table

LOGS = 0, 1, 2


def wrong_system(plant):
    return bo.System(
        plant.model,
        states={name: plant.limits.get(name) for name in plant.start},
        inputs={name: values[:2] for name, values in plant.inputs.items()},
        parameters={name: values[0] for name, values in plant.guesses.items()} | plant.forecast(0),
        measurements=plant.readings or list(plant.noise),
        delays=plant.delays,
        dt=plant.dt,
        continuous=bool(plant.substeps),
    )


def identified(plant, log):
    """The controller's first arguments, as for `with_affine` and `with_network`."""
    learned = bo.identify(
        wrong_system(plant),
        log[["run", "time", *plant.noise, *plant.inputs, *plant.logged]],
        priors={name: values[1:] for name, values in plant.guesses.items()},
        initial={name: value for name, value in plant.start.items() if name not in plant.noise},
        time="time",
        runs="run",
    )
    return (learned,)


def with_affine(plant, log):
    system = wrong_system(plant)
    return system, bo.fit_affine(*system.mismatch(log, run="run"))


def with_network(plant, log):
    system = wrong_system(plant)
    return system, bo.fit_bnn(*system.mismatch(log, run="run"), seed=0)


class Controller:
    """`bo.ScenarioTreeMPC`, as the simulator calls it."""

    def __init__(self, plant, *model, **options):
        def constraints(**values):
            return {name: excess <= 0 for name, excess in called(plant.excesses, values).items()}

        self.plant, self.steps = plant, []
        self.mpc = bo.ScenarioTreeMPC(
            *model,
            horizon=plant.horizon,
            stage_cost=plant.cost,
            constraints=constraints if plant.excesses else None,
            move_penalty=plant.move_penalty,
            **options,
        )

    def __call__(self, step, readings):
        plant, applied = self.plant, None
        if not step:
            self.mpc.reset()
            applied = {name: values[2] for name, values in plant.inputs.items()}
        ahead = [plant.forecast(step + k) for k in range(plant.horizon + 1)]
        forecast = {name: [stage[name] for stage in ahead] for name in ahead[0]}
        named = dict(zip(plant.noise, readings, strict=True))
        self.steps.append(self.mpc.step(named, parameters=forecast, applied=applied))
        return array(self.steps[-1].inputs)


def compare(name, learn):
    """A row of the table, from each of the `LOGS`."""
    plant = PLANTS[name]
    simulator, shares, ratios, seconds, violations, not_ok = Simulator(plant), [], [], [], 0, 0
    informed = informed_peer(simulator).safest_score()
    for log in map(simulator.step_tests, LOGS):
        nominal = offset_free_peer(simulator, log).safest_score()
        controller = Controller(plant, *learn(plant, log))
        ours = simulator.score(controller)
        shares.append((nominal.cost - ours.cost) / (nominal.cost - informed.cost))
        ratios.append(np.median(ours.seconds) / np.median(nominal.seconds))
        seconds.extend(ours.seconds)
        violations += ours.violations
        not_ok += sum(not step.ok for step in controller.steps)
    each = ", ".join(f"{share:.0%}" for share in shares)
    counts = len(seconds), violations, not_ok
    return [
        name,
        learn.__name__,
        f"{np.mean(shares):.0%}",
        each,
        *counts,
        np.mean(ratios),
        1e3 * max(seconds),
    ]


def main(names=()):
    names = names or [*PLANTS, "predictors"]
    rows = [compare(name, identified) for name in names if name != "predictors"]
    if "predictors" in names:
        rows += [compare("reactor", learn) for learn in (with_affine, with_network)]
    header = ["Plant", "model", "share", "by log", "steps", "over a limit", "not ok"]
    print_table([*header, "median step / nominal's", "slowest step, CPU ms"], rows)


if __name__ == "__main__":
    main(sys.argv[1:])
