"""One cooled stirred tank, which saponifies ethyl acetate: as a function, in Pyomo.DAE and as an IDAES unit.

The states are the ester's and the alkali's concentrations and the temperature. The inputs are the feed in
m³/s and the heat duty in W. The parameters are the Arrhenius factor and the heat of reaction.
"""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from pyomo.dae import ContinuousSet, DerivativeVar

import bhmopt as bo

DT, VOLUME, FEED, FEED_TEMPERATURE = 1.0, 1.5e-3, 100.0, 303.15
HEAT_CAPACITY, ACTIVATION = 55_388 * 75.327, 43_000 / 8.314462618
STATES = {"ester": (0, None), "alkali": (0, None), "T": (298.15, 323.15)}
INPUTS = {"flow": (0, 4e-4), "duty": (-3000, 3000)}
PARAMETERS = {"factor": 3.132e4, "heat": -49_000.0}
START = {"ester": 20.0, "alkali": 35.0, "T": 303.15}


def rates(ester, alkali, T, flow, duty, factor, heat):
    reaction = factor * pyo.exp(-ACTIVATION / T) * ester * alkali
    return {
        "ester": flow / VOLUME * (FEED - ester) - reaction,
        "alkali": flow / VOLUME * (FEED - alkali) - reaction,
        "T": flow / VOLUME * (FEED_TEMPERATURE - T) + (duty / VOLUME - heat * reaction) / HEAT_CAPACITY,
    }


def dae_model(times=(0, 10)):
    """With the reaction's rate as an algebraic variable."""
    m = pyo.ConcreteModel()
    m.t = ContinuousSet(initialize=times)
    m.c = pyo.Var(m.t, ["ester", "alkali"], bounds=(0, None), initialize=lambda m, t, name: START[name])
    m.T = pyo.Var(m.t, bounds=STATES["T"], initialize=START["T"])
    m.flow = pyo.Var(m.t, bounds=INPUTS["flow"], initialize=2e-4)
    m.duty = pyo.Var(m.t, bounds=INPUTS["duty"], initialize=0)
    m.reaction = pyo.Var(m.t, initialize=1)
    m.factor, m.heat = (pyo.Var(initialize=value) for value in PARAMETERS.values())
    m.dc, m.dT = DerivativeVar(m.c, wrt=m.t), DerivativeVar(m.T)

    @m.Constraint(m.t)
    def kinetics(m, t):
        return m.reaction[t] == m.factor * pyo.exp(-ACTIVATION / m.T[t]) * m.c[t, "ester"] * m.c[t, "alkali"]

    @m.Constraint(m.t, ["ester", "alkali"])
    def balance(m, t, name):
        return VOLUME * (m.dc[t, name] + m.reaction[t]) == m.flow[t] * (FEED - m.c[t, name])

    @m.Constraint(m.t)
    def energy(m, t):
        warming = VOLUME * m.dT[t] - m.flow[t] * (FEED_TEMPERATURE - m.T[t])
        return HEAT_CAPACITY * warming == m.duty[t] - VOLUME * m.heat * m.reaction[t]

    for variable in (m.factor, m.heat, m.T[0], m.c[0, "ester"], m.c[0, "alkali"]):
        variable.fix()
    return m


def idaes_model():
    from idaes.core import FlowsheetBlock
    from idaes.models.properties.examples.saponification_reactions import SaponificationReactionParameterBlock
    from idaes.models.properties.examples.saponification_thermo import SaponificationParameterBlock
    from idaes.models.unit_models import CSTR

    m = pyo.ConcreteModel()
    m.fs = fs = FlowsheetBlock(dynamic=True, time_set=[0, 10], time_units=pyo.units.s)
    fs.properties = SaponificationParameterBlock()
    fs.reactions = SaponificationReactionParameterBlock(property_package=fs.properties)
    fs.tank = CSTR(
        property_package=fs.properties,
        reaction_package=fs.reactions,
        has_holdup=True,
        has_heat_transfer=True,
        has_heat_of_reaction=True,
    )
    fs.reactions.arrhenius.set_value(PARAMETERS["factor"])
    feed = {"H2O": 55_388, "NaOH": FEED, "EthylAcetate": FEED, "SodiumAcetate": 0, "Ethanol": 0}
    for name, concentration in feed.items():
        fs.tank.inlet.conc_mol_comp[:, name].fix(concentration)
    fs.tank.inlet.temperature.fix(FEED_TEMPERATURE)
    fs.tank.inlet.pressure.fix(101_325)
    fs.tank.volume.fix(VOLUME)
    return m


_OUTLET = "fs.tank.outlet.conc_mol_comp[*,{}]".format
IDAES_PATHS = {
    "states": {
        "ester": _OUTLET("EthylAcetate"),
        "alkali": _OUTLET("NaOH"),
        "T": "fs.tank.outlet.temperature",
        "salt": _OUTLET("SodiumAcetate"),
        "ethanol": _OUTLET("Ethanol"),
    },
    "inputs": {"flow": "fs.tank.inlet.flow_vol", "duty": "fs.tank.heat_duty[0]"},
    "parameters": {"factor": "fs.reactions.arrhenius", "heat": "fs.reactions.dh_rxn[R1]"},
}
#: The IDAES unit also keeps the products, which affect nothing else.
PRODUCTS = {"salt": 0.0, "ethanol": 0.0}


def as_function():
    return bo.System(
        rates,
        states=STATES,
        inputs=INPUTS,
        dt=DT,
        parameters=PARAMETERS,
        continuous=True,
        measurements=["alkali", "T"],
    )


def as_dae():
    return bo.System.from_pyomo(
        dae_model,
        states={"ester": "c[*,ester]", "alkali": "c[0,alkali]", "T": "T"},
        inputs={"flow": "flow", "duty": "duty"},
        parameters={"factor": "factor", "heat": "heat"},
        measurements={"alkali": "c[:,alkali]", "T": "T"},
        dt=DT,
    )


def as_idaes():
    def build():
        m = idaes_model()
        for variable, (lower, upper) in zip(
            (m.fs.tank.inlet.flow_vol, m.fs.tank.heat_duty), INPUTS.values(), strict=True
        ):
            variable.setlb(lower), variable.setub(upper)
        return m

    sensors = {name: IDAES_PATHS["states"][name] for name in ("alkali", "T")}
    return bo.System.from_pyomo(build, **IDAES_PATHS, measurements=sensors, dt=DT)


def steps(rows, seed=0):
    """Inputs that are held for ten samples at a time."""
    levels = np.random.default_rng(seed).uniform([5e-5, -1000], [4e-4, 3000], (rows, 2))
    return pd.DataFrame(np.repeat(levels, 10, axis=0)[:rows], columns=list(INPUTS))
