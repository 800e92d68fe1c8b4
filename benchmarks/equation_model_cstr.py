"""IDAES's saponification CSTR as a glass box, with simulated experiments."""

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import scipy.stats as st
from idaes.core import FlowsheetBlock
from idaes.models.properties.examples.saponification_reactions import SaponificationReactionParameterBlock
from idaes.models.properties.examples.saponification_thermo import SaponificationParameterBlock
from idaes.models.unit_models import CSTR

import bhmopt as bo

INPUTS = {"T": "fs.cstr.inlet.temperature[0]", "flow": "fs.cstr.inlet.flow_vol[0]"}
PARAMETERS = {"A": "fs.rxn.arrhenius", "E": "fs.rxn.energy_activation"}
OUTPUTS = {"NaOH": "fs.cstr.outlet.conc_mol_comp[0,NaOH]"}
TRUE_PARAMETERS = {"A": 9e6, "E": 46_000.0}
PRIORS = {"A": st.lognorm(5.0, scale=3e6), "E": (20_000, 70_000)}
NOISE_SD = 0.3  # mol/m³
FEED = {"H2O": 55388.0, "NaOH": 100.0, "EthylAcetate": 100.0, "SodiumAcetate": 0.0, "Ethanol": 0.0}


def build() -> pyo.ConcreteModel:
    m = pyo.ConcreteModel()
    m.fs = FlowsheetBlock(dynamic=False)
    m.fs.properties = SaponificationParameterBlock()
    m.fs.rxn = SaponificationReactionParameterBlock(property_package=m.fs.properties)
    m.fs.cstr = CSTR(property_package=m.fs.properties, reaction_package=m.fs.rxn, has_heat_of_reaction=True)
    inlet = m.fs.cstr.inlet
    for species, concentration in FEED.items():
        inlet.conc_mol_comp[0, species].fix(concentration)
    inlet.flow_vol.fix(1e-3)
    inlet.temperature.fix(303.15)
    inlet.pressure.fix(101325.0)
    m.fs.cstr.volume.fix(1.5e-3)
    return m


def reactor() -> bo.EquationModel:
    return bo.EquationModel(build, inputs=INPUTS, parameters=PARAMETERS, outputs=OUTPUTS)


def experiments(rows: int, seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Data from the model itself, so that there is no discrepancy."""
    random = np.random.default_rng(seed)
    design = st.qmc.scale(st.qmc.LatinHypercube(2, rng=random).random(rows), [299, 1e-3], [320, 1e-2])
    X = pd.DataFrame(design, columns=list(INPUTS))
    return X, reactor().solve(X, TRUE_PARAMETERS) + random.normal(0, NOISE_SD, (rows, 1))
