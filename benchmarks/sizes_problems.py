"""Jobs that use every public call, on problems unlike the case studies. Each wraps its calls in `step`."""

import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from idaes.core.surrogate.pysmo.kriging import KrigingModel
from idaes.core.surrogate.surrogate_block import SurrogateBlock
from matplotlib import pyplot
from pyomo.contrib.parmest.examples.rooney_biegler.rooney_biegler import RooneyBieglerExperiment
from pyomo.dae import ContinuousSet, DerivativeVar
from scipy.integrate import solve_ivp

import bhmopt as bo


def process_data(rows, inputs, parameters, outputs):
    """Saturating yields. The glass box lacks an interaction and a ripple."""
    rng = np.random.default_rng(rows)
    X = pd.DataFrame(rng.random((rows, inputs)), columns=[f"x{i}" for i in range(inputs)])

    def glass_box(**v):
        def term(k, j):
            x = v[f"x{(k + j) % inputs}"]
            return v[f"k{k}"] * x ** (1 + k // inputs) / (1 + j * x)

        return {f"y{j}": 1 + sum(term(k, j) for k in range(parameters)) for j in range(outputs)}

    truth = {f"k{k}": 1 + 0.1 * k for k in range(parameters)}
    missing = 0.3 * np.sin(4 * X["x0"]) + 0.3 * X["x0"] * X["x1"]
    Y = pd.DataFrame(glass_box(**X, **truth)).add(missing, axis=0) + rng.normal(0, 0.03, (rows, outputs))
    return X, Y, glass_box, dict.fromkeys(truth, (0, 5))


def decision(predictor):
    m = pyo.ConcreteModel()
    m.x = pyo.Var(predictor.inputs, bounds=(0, 1))
    m.u = bo.UncertainBlock(predictor, inputs=dict(m.x.items()))
    centre = predictor.predict(dict.fromkeys(predictor.inputs, 0.5))
    target, reachable = centre.mean.iloc[0], centre.quantile(0.95).iloc[0]
    miss = m.u.expectation(lambda y0: abs(y0 - target["y0"]))
    m.cost = pyo.Objective(expr=miss + 0.1 * sum((x - 0.4) ** 2 for x in m.x.values()))
    last = predictor.outputs[-1]
    m.safe = pyo.Constraint(expr=m.u.quantile(last, level=0.95) <= max(target[last] + 0.1, reachable[last]))
    return m


def save_and_load(step, model):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model")
        step("`save` and `load`", lambda: (model.save(path), bo.load(path)))


def plot(step, name, *arguments, **options):
    step(f"`plots.{name}`", lambda: getattr(bo.plots, name)(*arguments, **options))
    pyplot.close("all")


def use(step, predictor, X):
    fresh = pd.DataFrame(np.random.default_rng(1).random((100, X.shape[1])), columns=X.columns)
    step("`predict` and `interval`, 100 rows", lambda: predictor.predict(fresh).interval())
    m = step("`UncertainBlock`, two measures", lambda: decision(predictor))
    step("`solve`", lambda: bo.solve(m))
    save_and_load(step, predictor)
    return m


def hybrid(step, *shape):
    X, Y, glass_box, priors = process_data(*shape)
    bounds = dict.fromkeys(X, (0, 1))
    model = step("`calibrate`", lambda: bo.calibrate(glass_box, X, Y, priors=priors, input_bounds=bounds))
    step("`report`", lambda: str(model.report()))
    step("`update`, two rows", lambda: model.update(X[:2] * 0.99, Y[:2]))
    m = use(step, model, X)
    step("`suggest`, two runs for the decision", lambda: bo.suggest(m, count=2))
    step("`suggest`, two runs for prediction", lambda: bo.suggest(model, count=2))
    plot(step, "posterior", model, "k0")
    plot(step, "residuals", model)
    plot(step, "prediction_band", model, X.assign(**dict.fromkeys(X.columns[1:], 0.5)), along="x0")


def gp(step, rows):
    X, Y, glass_box, priors = process_data(rows, 3, 3, 1)
    model = step("`fit_gp`", lambda: bo.fit_gp(X, Y))
    m = use(step, model, X)
    surface = step("`objective_surface`", lambda: bo.objective_surface(m, m.x["x0"], m.x["x1"]))
    plot(step, "objective_surface", surface)
    m.y, m.unit = pyo.Var(range(2)), SurrogateBlock(concrete=True)
    ends = {"input_vars": list(m.x.values()), "output_vars": list(m.y.values())}
    step("`idaes.as_surrogate`, built", lambda: m.unit.build_model(bo.idaes.as_surrogate(model), **ends))
    validation = step(
        "`cross_validate`, three folds",
        lambda: bo.cross_validate(X, Y, glass_box=glass_box, priors=priors, folds=3),
    )
    plot(step, "calibration_curve", validation)


def network(step, rows):
    X, Y, _, _ = process_data(rows, 4, 4, 2)
    step("`fit_affine`", lambda: bo.fit_affine(X, Y))
    bnn = step("`fit_bnn`", lambda: bo.fit_bnn(X, Y))
    step("`update`, a fifth as many rows", lambda: bnn.update(X[: rows // 5], Y[: rows // 5]))
    step("`calibrate_risk`", lambda: bo.calibrate_risk(bnn, 0.1))
    use(step, bnn, X)


def other_tools(step, rows):
    X, Y, _, _ = process_data(rows, 2, 2, 1)
    data = pd.DataFrame({"hour": 1 + 6 * X["x0"], "y": 8 * Y["y0"]})
    experiments = [RooneyBieglerExperiment(row) for _, row in data.iterrows()]
    step("`EquationModel.from_parmest`", lambda: bo.EquationModel.from_parmest(experiments))
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        kriging = KrigingModel(X.join(Y), fname=f"{folder}/kriging.pickle")
        kriging.get_feature_vector()
        kriging.training()
    step("`idaes.from_pysmo`", lambda: bo.idaes.from_pysmo(kriging))


def simulator(step, parameters):
    def washout(t, **k):
        def rates(_, c):
            return -np.array(list(k.values())) * c + np.append(0, c[:-1])

        return {"y": solve_ivp(rates, (0, t), np.ones(parameters), rtol=1e-8).y[:, -1].sum()}

    ranges = {f"k{i}": (0.5, 2) for i in range(parameters)}
    box = step("`emulate`", lambda: bo.emulate(washout, inputs={"t": (0.2, 3)}, parameters=ranges))
    X = pd.DataFrame({"t": np.linspace(0.2, 3, 12)})
    Y = pd.DataFrame([washout(t, **dict.fromkeys(ranges, 1.2)) for t in X["t"]])
    Y += np.random.default_rng(0).normal(0, 0.01, Y.shape)
    model = step("`calibrate`, adding runs", lambda: bo.calibrate(box, X, Y, priors=ranges))
    table = model.glass_box.runs
    step("`emulate`, from their table", lambda: bo.emulate(table, inputs=["t"], parameters=list(ranges)))


def periods(count):
    """Periods that share one calibrated unit, each with its own feed, and the way to declare their blocks."""
    X, Y, glass_box, priors = process_data(12, 2, 2, 1)
    unit = bo.calibrate(glass_box, X, Y, priors=priors, input_bounds=dict.fromkeys(X, (0, 1)))
    m = pyo.ConcreteModel()
    m.t = pyo.Set(initialize=range(count))
    m.x = pyo.Var(m.t, bounds=(0, 1), initialize=0.5)
    m.gain = pyo.Objective(expr=sum(pyo.log(0.1 + x) for x in m.x.values()), sense=pyo.maximize)
    return m, lambda: bo.UncertainBlock(unit, inputs=lambda t: {"x0": t / count / 2, "x1": m.x[t]}, index=m.t)


def blocks(step, count):
    m, units = periods(count)

    def declare():
        m.u = units()
        m.safe = pyo.Constraint(m.t, rule=lambda m, t: m.u[t].quantile("y0", level=0.95) <= 2.4)

    step("`UncertainBlock`, a quantile each", declare)
    step("`solve`, one start", lambda: bo.solve(m, starts=1))


def totals(step, count):
    m, units = periods(count)

    def declare():
        m.u = units()
        m.all = bo.UncertainBlock.of(mean=sum(block.output("y0") for block in m.u.values()) / count)
        m.cap = pyo.Constraint(expr=m.all.quantile("mean", level=0.95) <= 2.1)

    step("`UncertainBlock.of`, a quantile of their mean", declare)
    step("`solve`, one start", lambda: bo.solve(m, starts=1))


def stock(draws):
    """A harvest that is uncertain, and a purchase that makes up for a poor one."""
    growth = {"k": np.random.default_rng(0).gamma(16, 1 / 16, draws)}
    field = bo.HybridModel(lambda area, k: 10 * k * area / (1 + 0.1 * area), draws=growth, noise_variance=1.0)
    m = pyo.ConcreteModel()
    m.area = pyo.Var(bounds=(1, 20), initialize=5)
    m.field = bo.UncertainBlock(field, inputs={"area": m.area})
    return m


def samples(step, draws):
    def declare():
        m = stock(draws)
        m.cost = pyo.Objective(expr=m.area + m.field.expectation(lambda y: bo.maximum(40 - y, 0)))
        m.tail = pyo.Constraint(expr=m.field.cvar(lambda y: -y, level=0.9) <= -25)
        m.sure = pyo.Constraint(expr=m.field.probability(lambda y: y >= 25) >= 0.95)
        return m

    m = step("`HybridModel`, `expectation`, `cvar`, `probability`", declare)
    step("`solve`", lambda: bo.solve(m))
    step("`check`", m.field.check)


def recourse(step, count):
    def purchase(block, y):
        block.bought = pyo.Var(bounds=(0, None))
        block.enough = pyo.Constraint(expr=y + block.bought >= 40)
        return block.bought + 0.02 * block.bought**2

    m = stock(2000)
    cost = step("`recourse`", lambda: m.field.recourse(purchase, scenarios=count))
    m.cost = pyo.Objective(expr=m.area + m.field.expectation(cost))
    step("`solve`, one start", lambda: bo.solve(m, starts=1))
    step("`value_of_stochastic_solution`", lambda: bo.value_of_stochastic_solution(m, starts=1))
    step("`solve` with `ProgressiveHedging`", lambda: bo.solve(m, solver=bo.ProgressiveHedging(), starts=1))


def equations(step, stages):
    def cascade():
        m = pyo.ConcreteModel()
        m.feed, m.time, m.rate = (pyo.Var(initialize=1.0) for _ in range(3))
        m.c = pyo.Var(range(stages), bounds=(0, None), initialize=0.5)
        upstream = [m.feed, *m.c.values()]
        m.balance = pyo.Constraint(
            range(stages), rule=lambda m, i: upstream[i] - m.c[i] == m.rate * m.time / stages * m.c[i] ** 2
        )
        return m

    names = {
        "inputs": {"x0": "feed", "x1": "time"},
        "parameters": {"k": "rate"},
        "outputs": {"y0": f"c[{stages - 1}]"},
    }
    box = step("`EquationModel`", lambda: bo.EquationModel(cascade, **names))
    X = process_data(12, 2, 1, 1)[0]
    Y = pd.DataFrame({"y0": X["x0"] / (1 + 2 * X["x0"] * X["x1"] ** 1.3)})
    use(
        step,
        step("`calibrate`", lambda: bo.calibrate(box, X, Y, priors={"k": (0.1, 5)}, noise_sd=0.01, seed=0)),
        X,
    )


def scenarios(step, size):
    X, Y, _, _ = process_data(100 * size, 2, 2, 2)
    points = Y.sample(size, random_state=0)
    step("`match_moments`", lambda: bo.match_moments(points, Y))
    step("`fewest_branches`", lambda: bo.fewest_branches(Y[["y0"]], tolerance=0.1))
    step("`sigma_branches`, as many outputs", lambda: bo.sigma_branches(size))
    step("`corner_branches`, 1, 2 and 9 outputs", lambda: bo.corner_branches(round(size**0.5) - 1))
    affine = bo.fit_affine(X, Y)
    step(
        "`ScenarioGrid`, 100 times the points",
        lambda: bo.ScenarioGrid(affine, points={"x0": size, "x1": 100}),
    )


def flows(upper, lower, pump, valve=0.2):
    between = valve * pyo.sqrt(upper)
    return {"upper": upper + 0.3 * pump - between, "lower": lower + between - 0.15 * pyo.sqrt(lower)}


def leaking(state, inputs):
    ahead = flows(**state, **inputs)
    return {"upper": 0.98 * ahead["upper"], "lower": 0.99 * ahead["lower"]}


START = {"upper": 1.0, "lower": 1.0}
LIMITS = {"states": {"upper": (0.2, 2), "lower": (0.2, 3)}, "inputs": {"pump": (0.3, 1.2)}}
TANKS = bo.System(flows, parameters={"valve": 0.2}, dt=1, **LIMITS)


def tank_log(rows):
    """Two tanks in series, with a leak that the model lacks."""
    rng, state, log = np.random.default_rng(0), START, []
    for pump in rng.uniform(0.4, 1.2, rows // 10).repeat(10):
        log.append({name: value + rng.normal(0, 0.005) for name, value in state.items()} | {"pump": pump})
        state = leaking(state, {"pump": pump})
    return pd.DataFrame(log)


def logs(step, rows):
    log = tank_log(rows)
    step("`System.simulate`", lambda: TANKS.simulate(START, log[["pump"]]))
    affine = bo.fit_affine(*step("`System.mismatch`", lambda: TANKS.mismatch(log)))
    step("`trajectory_envelope`", lambda: bo.trajectory_envelope(TANKS, affine, START, log[["pump"]]))
    learned = step("`identify`", lambda: bo.identify(TANKS, log, priors={"valve": (0.05, 0.5)}))
    step("`predict` and `interval`, a free run", lambda: learned.predict(log).interval())
    step("`report`", lambda: str(learned.report()))
    save_and_load(step, learned)
    plot(step, "trajectory", learned, log, "lower")


def states(step, count):
    def build():
        m, trays = pyo.ConcreteModel(), range(count)
        m.t = ContinuousSet(bounds=(0, 1))
        m.feed, m.c = pyo.Var(m.t, bounds=(0, 2)), pyo.Var(trays, m.t, initialize=0.5)
        m.dc = DerivativeVar(m.c, wrt=m.t)

        @m.Constraint(trays, m.t)
        def balance(m, i, t):
            return m.dc[i, t] == (m.c[i - 1, t] if i else m.feed[t]) - m.c[i, t] - 0.1 * m.c[i, t] ** 2

        return m

    paths = {f"c{i}": f"c[{i},*]" for i in range(count)}
    system = step(
        "`System.from_pyomo`",
        lambda: bo.System.from_pyomo(build, states=paths, inputs={"feed": "feed"}, dt=1),
    )
    feed = pd.DataFrame({"feed": np.ones(100)})
    step("`System.simulate`, 100 steps", lambda: system.simulate(dict.fromkeys(paths, 0.5), feed))


def control(step, horizon):
    log = tank_log(500)
    affine = bo.fit_affine(*TANKS.mismatch(log))
    goal = {"horizon": horizon, "stage_cost": lambda lower: (lower - 2.5) ** 2}
    mpc = step("`ScenarioTreeMPC`", lambda: bo.ScenarioTreeMPC(TANKS, affine, robust_horizon=2, **goal))
    step("First `step`", lambda: mpc.step(START))
    plot(step, "scenario_tree", mpc)
    setting = {"noise": dict.fromkeys(START, 0.005), "steps": 50}
    run = step("`simulate`, 50 steps", lambda: bo.simulate(mpc, leaking, START, **setting))
    plot(step, "closed_loop", run)
    study = step(
        "`compare_controllers`, two such runs",
        lambda: bo.compare_controllers({"tree": mpc}, leaking, START, runs=2, **setting),
    )
    plot(step, "time_against_violations", study)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state")
        step("`save` and `restore`", lambda: (mpc.save(path), mpc.restore(path)))

    learned = bo.identify(TANKS, log, priors={"valve": (0.05, 0.5)})
    valves = bo.FixedScenarios(pd.DataFrame({"valve": [0.2, 0.17, 0.23]}))
    for name, build in {
        "`FixedScenarios`": lambda: bo.ScenarioTreeMPC(TANKS, valves, **goal),
        "a `HybridSystem`": lambda: bo.ScenarioTreeMPC(learned, **goal),
    }.items():
        step(f"Building and 50 steps, on {name}", lambda b=build: bo.simulate(b(), leaking, START, **setting))


def solver(step, size):
    """A hanging chain."""
    m = pyo.ConcreteModel()
    m.x = pyo.Var(range(size + 1), initialize=lambda m, i: i / size)
    m.y = pyo.Var(range(size + 1), initialize=0.0)
    for end in (m.x[0], m.y[0], m.x[size], m.y[size]):
        end.fix()
    stretch = [size**2 * ((m.x[i + 1] - m.x[i]) ** 2 + (m.y[i + 1] - m.y[i]) ** 2) for i in range(size)]
    m.link = pyo.Constraint(range(size), rule=lambda m, i: stretch[i] <= 4)
    m.energy = pyo.Objective(expr=sum(m.y.values()))
    ipopt = pyo.SolverFactory("bhmopt_ipopt")
    step("First solve", lambda: pyo.assert_optimal_termination(ipopt.solve(m)))
    m.y[size].fix(0.1)
    step("Solving again", lambda: pyo.assert_optimal_termination(ipopt.solve(m)))


# Each job with what its size counts, and a small size, a usual one and a large one.
JOBS = {
    hybrid: (
        "Hybrid model: rows, inputs, parameters, outputs",
        [(6, 2, 1, 1), (60, 4, 4, 2), (600, 8, 10, 3)],
    ),
    gp: ("GP: rows", [(6,), (60,), (600,)]),
    network: ("Network: rows", [(500,), (5000,), (50_000,)]),
    equations: ("Equation model: equations", [(2,), (20,), (200,)]),
    other_tools: ("From other tools: rows", [(5,), (20,), (200,)]),
    simulator: ("Simulator: parameters", [(1,), (3,), (5,)]),
    blocks: ("Blocks", [(2,), (20,), (200,)]),
    totals: ("Joined blocks", [(2,), (10,), (100,)]),
    samples: ("Posterior draws", [(1000,), (10_000,), (100_000,)]),
    recourse: ("Second-stage scenarios", [(5,), (50,), (500,)]),
    scenarios: ("Scenario points, with 100 samples each", [(3,), (10,), (100,)]),
    logs: ("Log: rows", [(100,), (1000,), (10_000,)]),
    states: ("Dynamic model: states", [(2,), (10,), (100,)]),
    control: ("Controller: horizon", [(3,), (10,), (100,)]),
    solver: ("Solver: links of a chain", [(100,), (1000,), (10_000,)]),
}
