"""Design an IDAES flowsheet around a reactor whose model is wrong, so that the product meets its limit.

A heater warms a feed of ethyl acetate and caustic, a reactor saponifies most of the ester, and a stripper
removes part of the rest. The plant's reactor is two tanks in series with a bypass; the glass box is one
ideal tank. The data are simulated, and the prices are made up.

    python -m models.flowsheet                     one data set, with a figure in results/
    python -m models.flowsheet --replicates 100    how often each design meets the limit on the plant
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import scipy.stats as st
from idaes.core import FlowsheetBlock
from idaes.core.util.initialization import propagate_state
from idaes.logger import ERROR
from idaes.models.properties.examples.saponification_reactions import SaponificationReactionParameterBlock
from idaes.models.properties.examples.saponification_thermo import SaponificationParameterBlock
from idaes.models.unit_models import CSTR, Heater, Separator
from idaes.models.unit_models.separator import SplittingType
from pyomo.network import Arc
from pyomo.util.calc_var_value import calculate_variable_from_constraint
from scipy.optimize import least_squares
from tqdm.auto import tqdm

import bhmopt as bo

ESTER = "EthylAcetate"
#: Concentrations in mol/m³, and the flow in m³/s.
FEED = {"H2O": 55388.0, "NaOH": 100.0, ESTER: 100.0, "SodiumAcetate": 1e-3, "Ethanol": 1e-3}
FLOW = 1e-3
BYPASS = 0.08
#: The reactor's inlet temperature in K, and its volume in m³.
INPUT_BOUNDS = {"T": (299.0, 320.0), "V": (0.0005, 0.012)}
PRIORS = {"A": st.lognorm(3.0, scale=3e6), "E": (30_000, 55_000)}
#: Runs spread over the bounds, and then trial runs at each first design.
RUNS, TRIALS = 12, 2
#: The relative scatter of the ester's concentration from run to run, which is known.
NOISE_SD = 0.03
#: The product may hold this much ester, in mol/m³, and must do so with this probability.
LIMIT, LEVEL = 8.0, 0.95
#: For each kW. At the middle price, heat and volume are nearly even substitutes.
HEAT_PRICES = (0.02, 0.1, 0.3)
CONCENTRATION = pyo.units.mol / pyo.units.m**3


def _flowsheet() -> pyo.ConcreteModel:
    m = pyo.ConcreteModel()
    m.fs = FlowsheetBlock(dynamic=False)
    m.fs.properties = SaponificationParameterBlock()
    return m


def _fix_feed(port) -> None:
    for species, concentration in FEED.items():
        port.conc_mol_comp[0, species].fix(concentration)
    port.flow_vol.fix(FLOW)
    port.temperature.fix(298.15)
    port.pressure.fix(101325.0)


def tanks(count: int, bypass: float) -> pyo.ConcreteModel:
    """Equal stirred tanks in series, and a share of the feed that goes round them."""
    m = _flowsheet()
    fs = m.fs
    fs.rxn = SaponificationReactionParameterBlock(property_package=fs.properties)
    fs.tank = CSTR(
        range(count), property_package=fs.properties, reaction_package=fs.rxn, has_heat_of_reaction=True
    )
    fs.pipe = Arc(range(1, count), rule=lambda fs, i: (fs.tank[i - 1].outlet, fs.tank[i].inlet))
    pyo.TransformationFactory("network.expand_arcs").apply_to(m)
    _fix_feed(fs.tank[0].inlet)
    fs.tank[0].inlet.flow_vol.fix((1 - bypass) * FLOW)
    fs.volume = pyo.Var(initialize=0.003, units=pyo.units.m**3)
    fs.shares = pyo.Constraint(range(count), rule=lambda fs, i: count * fs.tank[i].volume[0] == fs.volume)
    fed, left = fs.tank[0].inlet.conc_mol_comp[0, ESTER], fs.tank[count - 1].outlet.conc_mol_comp[0, ESTER]
    fs.ester = pyo.Expression(expr=bypass * fed + (1 - bypass) * left)
    return m


@cache
def reactor(count: int = 1, bypass: float = 0.0) -> bo.EquationModel:
    """By default, the glass box."""
    return bo.EquationModel(
        lambda: tanks(count, bypass),
        inputs={"T": "fs.tank[0].inlet.temperature[0]", "V": "fs.volume"},
        parameters={"A": "fs.rxn.arrhenius", "E": "fs.rxn.energy_activation"},
        outputs={"ester": "fs.ester"},
    )


def plant(X: pd.DataFrame) -> pd.DataFrame:
    """The ester that truly leaves the reactor, without noise."""
    return reactor(2, BYPASS).solve(X)


def experiments(seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    random = np.random.default_rng(seed)
    design = st.qmc.LatinHypercube(2, rng=random).random(RUNS)
    X = pd.DataFrame(st.qmc.scale(design, *np.transpose(list(INPUT_BOUNDS.values()))), columns=["T", "V"])
    return X, measure(X, random)


def measure(X: pd.DataFrame, random: np.random.Generator) -> pd.DataFrame:
    return plant(X) * random.lognormal(0, NOISE_SD, (len(X), 1))


def design_model(predictor: bo.Predictor, factor: float | None = None) -> pyo.ConcreteModel:
    """The product's ester rises with the reactor's, so the stripper is sized for that one's quantile.

    With a `factor`, it is sized for that multiple of the mean instead.
    """
    m = _flowsheet()
    fs = m.fs
    fs.heater = Heater(property_package=fs.properties)
    _fix_feed(fs.heater.inlet)
    heated = fs.heater.outlet
    heated.temperature[0].bounds, heated.temperature[0].value = INPUT_BOUNDS["T"], 310.0
    fs.litres = pyo.Var(initialize=4.0, bounds=[1000 * V for V in INPUT_BOUNDS["V"]], units=pyo.units.L)
    fs.reactor = bo.UncertainBlock(predictor, inputs={"T": heated.temperature[0], "V": fs.litres})
    ester = factor * fs.reactor.mean("ester") if factor else fs.reactor.quantile("ester", level=LEVEL)

    fs.stripper = Separator(
        property_package=fs.properties,
        outlet_list=["product", "vent"],
        split_basis=SplittingType.componentFlow,
    )
    inlet, kept = fs.stripper.inlet, fs.stripper.split_fraction

    @fs.Constraint(list(FEED))
    def reacted(fs, species):
        extent = heated.conc_mol_comp[0, ESTER] - ester
        made = {"H2O": 0, "NaOH": -1, ESTER: -1}.get(species, 1) * extent
        return inlet.conc_mol_comp[0, species] == heated.conc_mol_comp[0, species] + made

    @fs.Constraint(["flow_vol", "temperature", "pressure"])
    def carried(fs, name):
        return inlet.vars[name][0] == heated.vars[name][0]

    for species in FEED.keys() - {ESTER}:
        kept[0, "product", species].fix(0.99)
    fs.stages = pyo.Var(initialize=1.0, bounds=(0, 5))
    fs.stripping = pyo.Constraint(expr=kept[0, "product", ESTER] == 0.99 * pyo.exp(-fs.stages))
    fs.quality = pyo.Constraint(expr=fs.stripper.product.conc_mol_comp[0, ESTER] <= LIMIT * CONCENTRATION)
    duty = fs.heater.heat_duty[0] / (1000 * pyo.units.W)
    fs.heat_price = pyo.Param(initialize=HEAT_PRICES[0], mutable=True)
    fs.cost = pyo.Objective(expr=fs.heat_price * duty + 1.5 * fs.litres / pyo.units.L + 30 * fs.stages)
    _initialize(fs)
    return m


def _initialize(fs) -> None:
    """Unit by unit, as usual in IDAES."""
    with bo.use_as_ipopt():
        fs.heater.outlet.temperature.fix()
        fs.heater.initialize(outlvl=ERROR)
        fs.heater.outlet.temperature.unfix()
        fs.reactor.initialize()
        propagate_state(fs.stripper.inlet, fs.heater.outlet)
        for species, balance in fs.reacted.items():
            calculate_variable_from_constraint(fs.stripper.inlet.conc_mol_comp[0, species], balance)
        kept = fs.stripper.split_fraction[0, "product", ESTER]
        kept.fix(0.99 * np.exp(-fs.stages.value))
        fs.stripper.initialize(outlvl=ERROR)
        kept.unfix()


def decide(
    predictor: bo.Predictor, factor: float | None = None, kept: pd.DataFrame | None = None
) -> pd.DataFrame:
    """At each price of heat, the cheapest design and the chance that a run of the plant meets the limit.

    With `kept`, the reactor's T and V are those of that table, and only the stripper is sized.
    """
    m, rows = design_model(predictor, factor), []
    fs = m.fs
    for price in HEAT_PRICES:
        fs.heat_price.value = price
        if kept is not None:
            fs.heater.outlet.temperature[0].fix(kept.loc[price, "T"], skip_validation=True)
            fs.litres.fix(1000 * kept.loc[price, "V"], skip_validation=True)
        cost = bo.solve(m, starts=1).objective
        design = {"T": fs.heater.outlet.temperature[0].value, "V": fs.litres.value / 1000}
        fed, left = (port.conc_mol_comp[0, ESTER].value for port in (fs.stripper.inlet, fs.stripper.product))
        product = plant(pd.DataFrame([design])).iat[0, 0] * left / fed
        chance = st.norm.cdf(np.log(LIMIT / product) / NOISE_SD)
        rows.append(design | {"stages": fs.stages.value, "cost": cost, "meets limit": chance})
    return pd.DataFrame(rows, index=pd.Index(HEAT_PRICES, name="heat price"))


@cache
def true_optimum() -> pd.DataFrame:
    """The designs of someone who knows the plant, and faces only its noise."""
    kinetics = tanks(1, 0.0).fs.rxn
    truth = pd.DataFrame({"A": [kinetics.arrhenius.value], "E": [kinetics.energy_activation.value]})
    box, factor = reactor(2, BYPASS), float(np.exp(st.norm.ppf(LEVEL) * NOISE_SD))
    return decide(bo.HybridModel(box, draws=truth, units=box.units), factor)


def learn(X: pd.DataFrame, Y: pd.DataFrame, seed: int) -> dict[str, bo.Predictor]:
    """The hybrid model, and the glass box with its least-squares parameters."""
    box = reactor()

    def parameters(scaled: np.ndarray) -> dict[str, float]:
        return {"A": np.exp(scaled[0]), "E": 1000 * scaled[1]}

    fit = least_squares(lambda scaled: np.log(box.solve(X, parameters(scaled)) / Y)["ester"], [15.0, 43.0])
    options = {"input_bounds": INPUT_BOUNDS, "units": box.units, "draws": 500, "seed": seed}
    return {
        "hybrid": bo.calibrate(box, X, Y, priors=PRIORS, positive=True, noise_sd=NOISE_SD, **options),
        "fitted": bo.HybridModel(box, draws=pd.DataFrame([parameters(fit.x)]), units=box.units),
    }


def designs(X: pd.DataFrame, Y: pd.DataFrame, seed: int) -> pd.DataFrame:
    """An optimiser favours where a model errs on the hopeful side, so the first designs are put on trial.

    The design "as tried" keeps the reactor of the trials, and so cannot move to the next hopeful spot.
    """
    first = decide(learn(X, Y, seed)["hybrid"])
    trials = pd.concat([first[["T", "V"]]] * TRIALS, ignore_index=True)
    results = measure(trials, np.random.default_rng([seed, 1]))
    predictors = learn(*(pd.concat(rows, ignore_index=True) for rows in ((X, trials), (Y, results))), seed)
    found = {
        "true optimum": true_optimum(),
        "hybrid, before trials": first,
        "hybrid": decide(predictors["hybrid"]),
        "hybrid, as tried": decide(predictors["hybrid"], kept=first),
        "deterministic": decide(predictors["fitted"], factor=1.0),
    }
    return pd.concat(found, names=["design"]).swaplevel().sort_index(level=0, sort_remaining=False)


def study(replicates: int) -> pd.DataFrame:
    """The mean and standard error of each design's cost, and of its chance of meeting the limit."""
    tables = [designs(*experiments(seed), seed) for seed in tqdm(range(replicates), disable=None)]
    return pd.concat(tables)[["cost", "meets limit"]].groupby(level=[0, 1], sort=False).agg(["mean", "sem"])


def plot_reactor(predictors: dict[str, bo.Predictor], temperature: float):
    X = pd.DataFrame({"T": temperature, "V": np.linspace(*INPUT_BOUNDS["V"], 40)})
    axis = bo.plots.prediction_band(predictors["hybrid"], X, along="V")
    axis.plot(X["V"], predictors["fitted"].predict(X).mean, "C1--", label="fitted glass box")
    axis.plot(X["V"], plant(X), "k", label="plant")
    axis.set(
        xlabel="volume (m³)", ylabel="ester (mol/m³)", title=f"Reactor outlet, fed at {temperature:.0f} K"
    )
    axis.legend()
    return axis.figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--replicates", type=int, help="run the study on this many data sets")
    if replicates := parser.parse_args().replicates:
        print(study(replicates).round(3).to_string())
        return
    predictors = learn(*experiments(0), seed=0)
    table = designs(*experiments(0), seed=0)
    print(predictors["hybrid"], table.round(4).to_string(), sep="\n\n")
    Path("results").mkdir(exist_ok=True)
    plot_reactor(predictors, table.loc[(HEAT_PRICES[1], "hybrid"), "T"]).savefig(
        "results/flowsheet.png", dpi=150
    )


if __name__ == "__main__":
    main()
