"""The HDA flowsheet of IDAES's tutorial, with a conversion that is a logistic function of temperature.

Toluene and hydrogen are heated and react to benzene. One flash recycles the gas, and a second takes the
product. The properties, the feeds and the initialisation come from the `idaes-examples` package.
"""

import io
from contextlib import redirect_stdout

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.models import unit_models as units
from idaes.models.properties.modular_properties import GenericParameterBlock, GenericReactionParameterBlock
from idaes.models.unit_models.pressure_changer import ThermodynamicAssumption
from idaes_examples.mod.hda.hda_flowsheet_extras import fix_inlet_states, manual_propagation
from idaes_examples.mod.hda.hda_ideal_VLE_modular import thermo_config
from idaes_examples.mod.hda.hda_reaction_modular import reaction_config
from pyomo.network import Arc
from scipy.stats import qmc

import bhmopt as bo

INPUTS = {
    "heater": "fs.H101.outlet.temperature[0]",
    "cooler": "fs.F101.vap_outlet.temperature[0]",
    "flash": "fs.F102.vap_outlet.temperature[0]",
}
PARAMETERS = {"midpoint": "fs.midpoint", "width": "fs.width"}
OUTPUTS = {"purity": "fs.purity", "production": "fs.production"}
BOUNDS = {"heater": (550, 650), "cooler": (305, 330), "flash": (370, 378)}  # K
PRIORS = {"midpoint": (400, 700), "width": (5, 150)}  # K
TRUTH = {"midpoint": 565.0, "width": 35.0}
NOISE = {"purity": 0.003, "production": 0.002}
# The package's initialisation knows the streams by these numbers.
_STREAMS = (
    "I101.outlet M101.inlet_1, I102.outlet M101.inlet_2, M101.outlet H101.inlet, H101.outlet R101.inlet, "
    "R101.outlet F101.inlet, F101.vap_outlet S101.inlet, F101.liq_outlet F102.inlet, "
    "S101.recycle C101.inlet, C101.outlet M101.inlet_3, F102.vap_outlet P101.inlet, "
    "F102.liq_outlet P102.inlet, S101.purge P103.inlet"
)


def build() -> pyo.ConcreteModel:
    """The flowsheet, solved at 600 K and a conversion of 0.73."""
    m = pyo.ConcreteModel()
    fs = m.fs = FlowsheetBlock(dynamic=False)
    fs.properties = GenericParameterBlock(**thermo_config)
    fs.reactions = GenericReactionParameterBlock(property_package=fs.properties, **reaction_config)
    flash = {"has_heat_transfer": True, "has_pressure_change": True}
    reactor = {"reaction_package": fs.reactions, "has_heat_of_reaction": True, "has_heat_transfer": True}
    for names, kind, options in (
        ("I101 I102", units.Feed, {}),
        ("M101", units.Mixer, {"num_inlets": 3}),
        ("H101", units.Heater, {"has_phase_equilibrium": True}),
        ("R101", units.StoichiometricReactor, reactor),
        ("F101 F102", units.Flash, flash),
        ("S101", units.Separator, {"outlet_list": ["purge", "recycle"]}),
        ("C101", units.PressureChanger, {"thermodynamic_assumption": ThermodynamicAssumption.isothermal}),
        ("P101 P102 P103", units.Product, {}),
    ):
        for name in names.split():
            fs.add_component(name, kind(property_package=fs.properties, **options))
    for number, stream in enumerate(_STREAMS.split(", "), 1):
        source, destination = map(fs.find_component, stream.split())
        fs.add_component(f"s{number:02}", Arc(source=source, destination=destination))
    pyo.TransformationFactory("network.expand_arcs").apply_to(m)

    tear = fix_inlet_states(m)
    for name, value in {"heater": 600, "cooler": 325, "flash": 375}.items():
        m.find_component(INPUTS[name]).fix(value)
    fs.R101.heat_duty.fix(0)
    fs.F101.deltaP.fix(0)
    fs.F102.deltaP.fix(-200_000)
    fs.S101.split_fraction[0, "purge"].fix(0.2)
    fs.C101.outlet.pressure.fix(350_000)

    fs.midpoint, fs.width = pyo.Var(initialize=560), pyo.Var(initialize=40)
    fs.midpoint.fix()
    fs.width.fix()
    before, after = fs.R101.control_volume.properties_in[0], fs.R101.control_volume.properties_out[0]
    fed, left = (state.flow_mol_phase_comp["Vap", "toluene"] for state in (before, after))
    fs.R101.conversion = pyo.Var(initialize=0.73, bounds=(0, 1))
    fs.R101.conversion.fix()
    fs.R101.converted = pyo.Constraint(expr=fs.R101.conversion * fed == fed - left)
    product = fs.F102.control_volume.properties_out[0].flow_mol_phase_comp
    fs.production = pyo.Expression(expr=product["Vap", "benzene"])
    fs.purity = pyo.Expression(expr=fs.production / (fs.production + product["Vap", "toluene"]))
    with bo.use_as_ipopt(), redirect_stdout(io.StringIO()):
        manual_propagation(m, tear)
    fs.R101.conversion.unfix()
    excess = (m.find_component(INPUTS["heater"]) / pyo.units.K - fs.midpoint) / fs.width
    fs.kinetics = pyo.Constraint(expr=fs.R101.conversion == 1 / (1 + pyo.exp(-excess)))
    pyo.assert_optimal_termination(pyo.SolverFactory("bhmopt_ipopt").solve(m))
    return m


def glass_box(model: pyo.ConcreteModel) -> bo.EquationModel:
    return bo.EquationModel(model, inputs=INPUTS, parameters=PARAMETERS, outputs=OUTPUTS)


def experiments(box: bo.EquationModel, rows: int = 10, seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    rng = np.random.default_rng(seed)
    design = qmc.scale(qmc.LatinHypercube(len(BOUNDS), rng=rng).random(rows), *np.array([*BOUNDS.values()]).T)
    X = pd.DataFrame(design, columns=list(BOUNDS))
    return X, box.solve(X, TRUTH) + rng.normal(0, list(NOISE.values()), (rows, len(NOISE)))


def design(hybrid: bo.HybridModel) -> pyo.ConcreteModel:
    """The least heating and cooling with which the product meets both specifications, 95 times in 100."""
    m = pyo.ConcreteModel()
    m.setting = pyo.Var(BOUNDS, bounds=BOUNDS, initialize={"heater": 600, "cooler": 325, "flash": 375})
    m.plant = bo.UncertainBlock(hybrid, inputs={name: m.setting[name] for name in BOUNDS})
    m.on_specification = pyo.Expression(
        expr=m.plant.probability(lambda purity, production: pyo.land(purity >= 0.82, production >= 0.18))
    )
    m.specification = pyo.Constraint(expr=m.on_specification >= 0.95)
    m.utilities = pyo.Objective(expr=m.setting["heater"] - 2 * m.setting["cooler"] + m.setting["flash"])
    return m
