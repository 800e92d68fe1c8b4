"""The simulator of `closed_loop`, and its two rival controllers. They use CasADi, and nothing of bhmopt."""

import inspect
import itertools
import time
from typing import NamedTuple

import casadi as ca
import numpy as np
import pandas as pd

SEEDS = 101, 102, 103
_SLACK_PRICE = 3e3
_IPOPT = {
    "print_level": 0,
    "sb": "yes",
    "tol": 1e-6,
    "max_iter": 150,
    "warm_start_init_point": "yes",
    "mu_init": 1e-4,
    "bound_relax_factor": 0,
    "mumps_pivot_order": 0,
    "mumps_scaling": 0,
}


def called(function, values):
    """`function` of those `values` that it names."""
    wanted = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values()):
        return function(**values)
    return function(**{name: values[name] for name in wanted if name in values})


def array(named):
    return np.array(list(named.values()), dtype=float)


class Score(NamedTuple):
    """The mean cost of a run, and for all steps the excess over each limit and the CPU seconds."""

    cost: float
    excesses: np.ndarray
    seconds: np.ndarray

    @property
    def violations(self):
        return int((self.excesses > 1e-6).any(axis=1).sum())


class Simulator:
    """A plant as CasADi functions. `sent` (inputs, depth) holds the latest inputs, oldest first."""

    def __init__(self, plant):
        self.plant, self.depth = plant, 1 + max(plant.delays.values(), default=0)
        self.lowest, self.highest, self.first_inputs = array(plant.inputs).T
        state, known = ca.SX.sym("x", len(plant.start)), ca.SX.sym("known", len(plant.forecast(0)))
        sent, upset = ca.SX.sym("sent", len(plant.inputs), self.depth), ca.SX.sym("upset")
        biases = ca.SX.sym("bias", len(plant.biases))
        names = [*plant.start, *plant.inputs, *plant.forecast(0)]
        values = dict(zip(names, ca.vertsplit(ca.vertcat(state, sent[:, -1], known)), strict=True))
        guesses = {name: guess for name, (guess, _, _) in plant.guesses.items()}
        #: (states, biases)
        self.biased = np.array([[float(name == other) for other in plant.biases] for name in plant.start])
        truth = self._stepped(plant.truth, values | {"upset": upset}, state, sent)
        model = self._stepped(plant.model, values | guesses, state, sent) + self.biased @ biases
        self.truth = ca.Function("truth", [state, sent, known, upset], [truth])
        self.model = ca.Function("model", [state, sent, known, biases], [model])
        self.cost = ca.Function("cost", [state, sent[:, -1], known], [called(plant.cost, values)])
        self.excesses = ca.Function("excesses", [state, known], [ca.vcat(self._excesses(values))])
        read = called(plant.readings, values) if plant.readings else values
        self.sensors = ca.evalf(ca.jacobian(ca.vcat([read[name] for name in plant.noise]), state)).full()

    def known(self, step):
        return array(self.plant.forecast(step))

    def at_rest(self):
        return np.tile(self.first_inputs[:, None], self.depth)

    def run(self, controller, seed, steps):
        """`controller(step, readings)` gives the inputs. Returns a historian's log, and the `Score`."""
        plant, rng = self.plant, np.random.default_rng(seed)
        state, sent, upset, (size, kept) = array(plant.start), self.at_rest(), 0.0, plant.upset
        rows, cost, excesses, seconds = [], 0.0, [], []
        for step in range(steps):
            upset = kept * upset + size * np.sqrt(1 - kept**2) * rng.normal()
            readings = self.sensors @ state + rng.normal(0, array(plant.noise))
            began = time.process_time()
            inputs = np.clip(controller(step, readings), self.lowest, self.highest)
            seconds.append(time.process_time() - began)
            moves, known = (inputs - sent[:, -1]) / (self.highest - self.lowest), self.known(step)
            cost += float(self.cost(state, inputs, known)) + plant.move_penalty * moves @ moves
            sent = np.column_stack([sent[:, 1:], inputs])
            state = self.truth(state, sent, known, upset + plant.routine(step)).full().ravel()
            excesses.append(self.excesses(state, self.known(step + 1)).full().ravel())
            rows.append([step * plant.dt, *readings, *inputs, *known])
        log = pd.DataFrame(rows, columns=["time", *plant.noise, *plant.inputs, *plant.forecast(0)])
        return log, Score(cost, np.array(excesses), np.array(seconds))

    def score(self, controller, seeds=SEEDS):
        """Over a run for each seed. The `controller` must start afresh at step 0."""
        costs, excesses, seconds = zip(
            *(self.run(controller, seed, self.plant.steps)[1] for seed in seeds), strict=True
        )
        return Score(float(np.mean(costs)), np.vstack(excesses), np.concatenate(seconds))

    def step_tests(self, seed):
        """A log in which each input jumps at random times."""
        plant, rng, logs = self.plant, np.random.default_rng(seed), []
        (runs, rows), ranges = plant.test_size, array(plant.test_ranges).T
        levels = np.empty(len(plant.inputs))

        def tester(step, readings):
            jumps = rng.uniform(size=len(levels)) < 1 / plant.test_hold
            levels[jumps] = rng.uniform(*ranges)[jumps]
            return self.first_inputs if plant.delays and not step else levels

        for run in range(runs):
            levels[:] = rng.uniform(*ranges)
            logs.append(self.run(tester, 1000 * (seed + 1) + run, rows)[0].assign(run=run))
        return pd.concat(logs, ignore_index=True)

    def _stepped(self, equations, values, state, sent):
        plant = self.plant

        def result(name):
            lags = [plant.delays.get((source, name), 0) for source in plant.inputs]
            acting = {source: sent[k, -1 - lags[k]] for k, source in enumerate(plant.inputs)}
            return called(equations, values | acting | {"exp": ca.exp})[name]

        results = ca.cse(ca.vcat([result(name) for name in plant.start]))
        if not plant.substeps:
            return results
        end, length = state, plant.dt / plant.substeps
        for _ in range(plant.substeps):
            slopes = [ca.substitute(results, state, end)]
            for share in (0.5, 0.5, 1):
                slopes.append(ca.substitute(results, state, end + share * length * slopes[-1]))
            end = end + length * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3]) / 6
        return end

    def _excesses(self, values):
        excesses = list(called(self.plant.excesses, values).values()) if self.plant.excesses else []
        for name, (lowest, highest) in self.plant.limits.items():
            if lowest is not None:
                excesses.append(values.get(lowest, lowest) - values[name])
            if highest is not None:
                excesses.append(values[name] - values.get(highest, highest))
        return excesses


class KalmanFilter:
    """Of the states and the last argument of `advance`, which keeps a share `kept` of its offset from `rest`.

    `first` and `added` are the variances of all these at the start, and those that each step adds.
    """

    def __init__(self, simulator, advance, rest, kept, first, added):
        self.advance, self.rest, self.kept, self.first, self.added = advance, rest, kept, first, added
        state, sent, known, errors = arguments = advance.sx_in()
        after = ca.vertcat(advance(*arguments), rest + kept * (errors - rest))
        both = ca.vertcat(state, errors)
        self._linearized = ca.Function("linearized", [both, sent, known], [after, ca.jacobian(after, both)])
        self._sensors = np.pad(simulator.sensors, [(0, 0), (0, len(rest))])
        self._noise = np.diag(array(simulator.plant.noise) ** 2)
        self._start = np.append(array(simulator.plant.start), rest)

    def reset(self):
        self.mean, self.covariance = self._start, np.diag(self.first)

    def correct(self, readings):
        """Returns twice the readings' negative log-likelihood."""
        surprise, cross = readings - self._sensors @ self.mean, self.covariance @ self._sensors.T
        spread = self._sensors @ cross + self._noise
        gain = np.linalg.solve(spread, cross.T).T
        self.mean, self.covariance = self.mean + gain @ surprise, self.covariance - gain @ spread @ gain.T
        return surprise @ np.linalg.solve(spread, surprise) + np.linalg.slogdet(spread)[1]

    def predict(self, sent, known):
        after, slopes = (part.full() for part in self._linearized(self.mean, sent, known))
        self.mean, self.covariance = after.ravel(), slopes @ self.covariance @ slopes.T + np.diag(self.added)


class Peer:
    """Multiple shooting by a warm Ipopt, from the estimate of `kalman`, with a `back_off` from each limit."""

    def __init__(self, simulator, kalman):
        self.simulator, self.kalman, plant = simulator, kalman, simulator.plant
        horizon, depth, limits = plant.horizon, simulator.depth, simulator.excesses.numel_out(0)
        self.back_off = np.zeros(limits)
        states, inputs = ca.SX.sym("x", len(plant.start), horizon), ca.SX.sym("u", len(plant.inputs), horizon)
        root, past = ca.SX.sym("root", len(plant.start)), ca.SX.sym("past", len(plant.inputs), depth)
        known = ca.SX.sym("known", len(plant.forecast(0)), horizon + 1)
        slacks, back_off = ca.SX.sym("slack", limits, horizon), ca.SX.sym("back_off", limits)
        errors = ca.SX.sym("error", len(kalman.rest))
        path, sent = ca.horzcat(root, states), ca.horzcat(past, inputs)
        cost, defects, excesses = _SLACK_PRICE * ca.sum1(ca.vec(slacks)), [], []
        for k in range(horizon):
            moves = (inputs[:, k] - sent[:, depth + k - 1]) / (simulator.highest - simulator.lowest)
            cost += simulator.cost(path[:, k], inputs[:, k], known[:, k])
            cost += plant.move_penalty * ca.sumsqr(moves)
            expected = kalman.rest + kalman.kept**k * (errors - kalman.rest)
            latest = sent[:, k + 1 : k + 1 + depth]
            defects.append(states[:, k] - kalman.advance(path[:, k], latest, known[:, k], expected))
            excesses.append(simulator.excesses(states[:, k], known[:, k + 1]) + back_off - slacks[:, k])
        problem = {
            "x": ca.veccat(inputs, states, slacks),
            "p": ca.veccat(root, errors, past, known, back_off),
            "f": cost,
            "g": ca.vcat(defects + excesses),
        }
        options = {"print_time": False, "show_eval_warnings": False, "ipopt": _IPOPT}
        self._solver = ca.nlpsol("peer", "ipopt", problem, options)

        def by_stage(*parts):
            return np.concatenate([np.tile(part, horizon) for part in parts])

        ones, no_slack = np.ones(len(plant.start)), np.zeros(limits)
        self._guess = by_stage(simulator.first_inputs, array(plant.start), no_slack)
        self._bounds = {
            "lbx": by_stage(simulator.lowest, plant.floor * ones, no_slack),
            "ubx": by_stage(simulator.highest, np.inf * ones, no_slack + np.inf),
            "lbg": by_stage(0 * ones, no_slack - np.inf),
            "ubg": 0,
        }

    def __call__(self, step, readings):
        simulator, kalman = self.simulator, self.kalman
        if not step:
            kalman.reset()
            self._sent, self._warm = simulator.at_rest(), {"x0": self._guess}
        kalman.correct(readings)
        known = [simulator.known(step + k) for k in range(simulator.plant.horizon + 1)]
        given = np.concatenate([kalman.mean, *self._sent.T, *known, self.back_off])
        solution = self._solver(p=given, **self._bounds, **self._warm)
        self._warm = {"x0": solution["x"], "lam_x0": solution["lam_x"], "lam_g0": solution["lam_g"]}
        inputs = solution["x"].full().ravel()[: len(self._sent)]
        self._sent = np.column_stack([self._sent[:, 1:], inputs])
        kalman.predict(self._sent, known[0])
        return inputs

    def safest_score(self):
        """With about the least back-offs that break no limit in the very runs that are scored."""
        for attempt in range(6):
            score = self.simulator.score(self)
            if not score.violations:
                break
            self.back_off = self.back_off + (1.03 + 0.15 * attempt) * score.excesses.max(axis=0).clip(0)
        safe = self.back_off
        for share in (0.9, 0.5, 0.5):
            self.back_off = (safe + share * score.excesses.max(axis=0)).clip(0)
            if score.violations or (self.back_off >= 0.9 * safe).all():
                break
            if not (bolder := self.simulator.score(self)).violations:
                score, safe = bolder, self.back_off
        return score


def offset_free_peer(simulator, log):
    """The wrong model with walking biases. Its filter has the noise under which `log` is likeliest."""
    plant, sizes = simulator.plant, array(simulator.plant.biases)

    def tuned(white, walk):
        first = np.append(simulator.biased @ sizes, 3 * walk * sizes) ** 2
        added = np.append(white * simulator.biased @ sizes, walk * sizes) ** 2
        return KalmanFilter(simulator, simulator.model, 0 * sizes, 1.0, first, added)

    def misfit(kalman):
        total = 0.0
        for _, run in log[log["run"] < 3].groupby("run"):
            kalman.reset()
            sent = simulator.at_rest()
            columns = (
                run[list(names)].to_numpy() for names in (plant.noise, plant.inputs, plant.forecast(0))
            )
            for readings, inputs, known in zip(*columns, strict=True):
                total += kalman.correct(readings)
                sent = np.column_stack([sent[:, 1:], inputs])
                kalman.predict(sent, known)
        return np.nan_to_num(total, nan=np.inf)

    filters = itertools.starmap(tuned, itertools.product((0.2, 1.0), (0.02, 0.06, 0.2, 0.6, 2.0)))
    return Peer(simulator, min(filters, key=misfit))


def informed_peer(simulator):
    """The true equations, and the upset's mean, variance and correlation. It has only the plant's sensors."""
    plant = simulator.plant
    (size, kept), routine = plant.upset, np.array([plant.routine(step) for step in range(plant.steps)])
    swings, variance = routine - routine.mean(), size**2 + routine.var()
    kept = (kept * size**2 + np.mean(swings * np.roll(swings, 1))) / variance
    first = np.append(np.zeros(len(plant.start)), variance)
    rest = routine.mean(keepdims=True)
    return Peer(simulator, KalmanFilter(simulator, simulator.truth, rest, kept, first, (1 - kept**2) * first))
