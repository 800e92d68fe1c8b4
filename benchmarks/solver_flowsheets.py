"""IDAES models that need no compiled extension. Each is initialised with the solver named "ipopt"."""

import idaes.logger
import pyomo.environ as pyo
from idaes.core import FlowsheetBlock
from idaes.core.util.initialization import propagate_state
from idaes.models import unit_models as units
from idaes.models.properties.activity_coeff_models.BTX_activity_coeff_VLE import BTXParameterBlock
from idaes.models.properties.examples.saponification_reactions import SaponificationReactionParameterBlock
from idaes.models.properties.examples.saponification_thermo import SaponificationParameterBlock
from idaes.models.unit_models.heat_exchanger import delta_temperature_underwood_callback
from pyomo.network import Arc

QUIET = {"outlvl": idaes.logger.ERROR}


def _flowsheet():
    m = pyo.ConcreteModel()
    m.fs = FlowsheetBlock(dynamic=False)
    return m


def _fix_btx(port, flow, temperature):
    port.flow_mol.fix(flow)
    port.temperature.fix(temperature)
    port.pressure.fix(101325)
    port.mole_frac_comp.fix(0.5)


def _fix_ester(port):
    port.flow_vol.fix(1e-3)
    port.temperature.fix(303.15)
    port.pressure.fix(101325)
    feed = {"H2O": 55388, "NaOH": 100, "EthylAcetate": 100, "SodiumAcetate": 1e-3, "Ethanol": 1e-3}
    for name, concentration in feed.items():
        port.conc_mol_comp[0, name].fix(concentration)


def _add_reactor(fs):
    fs.properties = SaponificationParameterBlock()
    fs.reactions = SaponificationReactionParameterBlock(property_package=fs.properties)
    fs.reactor = units.CSTR(
        property_package=fs.properties,
        reaction_package=fs.reactions,
        has_heat_of_reaction=True,
        has_heat_transfer=True,
    )
    fs.reactor.volume.fix(1.5e-3)
    fs.reactor.heat_duty.fix(0)


def cstr(initialize=True):
    """Saponification in a stirred tank."""
    m = _flowsheet()
    _add_reactor(m.fs)
    _fix_ester(m.fs.reactor.inlet)
    if initialize:
        m.fs.reactor.initialize(**QUIET)
        m.fs.reactor.volume.fix(3e-3)
    return m


def flash(initialize=True):
    """A flash of benzene and toluene."""
    m = _flowsheet()
    m.fs.properties = BTXParameterBlock(valid_phase=("Liq", "Vap"), activity_coeff_model="Ideal")
    m.fs.flash = units.Flash(property_package=m.fs.properties)
    _fix_btx(m.fs.flash.inlet, 1, 368)
    m.fs.flash.heat_duty.fix(0)
    m.fs.flash.deltaP.fix(0)
    if initialize:
        m.fs.flash.initialize(**QUIET)
        m.fs.flash.heat_duty.fix(2000)
    return m


def heat_exchanger(underwood=False):
    """Two liquid streams of benzene and toluene. Underwood's mean temperature needs a cube root."""
    m = _flowsheet()
    m.fs.properties = BTXParameterBlock(valid_phase="Liq")
    side = {"property_package": m.fs.properties}
    mean = {"delta_temperature_callback": delta_temperature_underwood_callback} if underwood else {}
    m.fs.exchanger = exchanger = units.HeatExchanger(hot_side=side, cold_side=side, **mean)
    _fix_btx(exchanger.hot_side_inlet, 5, 365)
    _fix_btx(exchanger.cold_side_inlet, 1, 300)
    exchanger.area.fix(1)
    exchanger.overall_heat_transfer_coefficient.fix(100)
    exchanger.initialize(**QUIET)
    exchanger.area.fix(1.5)
    return m


def recycle():
    """Mixer, heater and flash, with part of the liquid sent back. The loop is still to be closed."""
    m = _flowsheet()
    fs = m.fs
    fs.properties = BTXParameterBlock(valid_phase=("Liq", "Vap"), activity_coeff_model="Ideal")
    fs.mixer = units.Mixer(property_package=fs.properties, inlet_list=["feed", "back"])
    fs.heater = units.Heater(property_package=fs.properties)
    fs.flash = units.Flash(property_package=fs.properties)
    fs.splitter = units.Separator(property_package=fs.properties, outlet_list=["back", "product"])
    fs.mixed = Arc(source=fs.mixer.outlet, destination=fs.heater.inlet)
    fs.heated = Arc(source=fs.heater.outlet, destination=fs.flash.inlet)
    fs.liquid = Arc(source=fs.flash.liq_outlet, destination=fs.splitter.inlet)
    fs.returned = Arc(source=fs.splitter.back, destination=fs.mixer.back)
    pyo.TransformationFactory("network.expand_arcs").apply_to(m)
    _fix_btx(fs.mixer.feed, 1, 360)
    fs.heater.outlet.temperature.fix(368)
    fs.flash.heat_duty.fix(0)
    fs.flash.deltaP.fix(0)
    fs.splitter.split_fraction[0, "back"].fix(0.4)
    _fix_btx(fs.mixer.back, 0.3, 360)
    fs.mixer.initialize(**QUIET)
    for variable in fs.mixer.back.iter_vars():
        variable.unfix()
    for arc, unit in ((fs.mixed, fs.heater), (fs.heated, fs.flash), (fs.liquid, fs.splitter)):
        propagate_state(arc)
        unit.initialize(**QUIET)
    # The minimum of two equal pressures would leave the loop's pressure all but undetermined.
    fs.mixer.mixture_pressure.deactivate()
    fs.mixer.outlet.pressure.fix(101325)
    return m


def tray_column(trays=10):
    """A column that splits benzene and toluene, after a change of its reflux."""
    from idaes.models_extra.column_models import TrayColumn
    from idaes.models_extra.column_models.condenser import CondenserType, TemperatureSpec

    m = _flowsheet()
    m.fs.properties = BTXParameterBlock(valid_phase=("Liq", "Vap"), activity_coeff_model="Ideal")
    m.fs.column = column = TrayColumn(
        number_of_trays=trays,
        feed_tray_location=trays // 2,
        condenser_type=CondenserType.totalCondenser,
        condenser_temperature_spec=TemperatureSpec.atBubblePoint,
        property_package=m.fs.properties,
    )
    _fix_btx(column.feed, 40, 368)
    column.condenser.reflux_ratio.fix(1.4)
    column.condenser.condenser_pressure.fix(101325)
    column.reboiler.boilup_ratio.fix(1.3)
    column.initialize(**QUIET)
    column.condenser.reflux_ratio.fix(1.8)
    return m


def hda_design():
    """The temperatures at which the HDA flowsheet makes enough pure benzene with the least heat."""
    from benchmarks import hda_flowsheet

    m = hda_flowsheet.build()
    for name, path in hda_flowsheet.INPUTS.items():
        setting = m.find_component(path)
        setting.unfix()
        setting.bounds = hda_flowsheet.BOUNDS[name]
    m.pure = pyo.Constraint(expr=m.fs.purity >= 0.82)
    m.enough = pyo.Constraint(expr=m.fs.production >= 0.15)
    m.heat = pyo.Objective(expr=(m.fs.H101.heat_duty[0] + m.fs.F102.heat_duty[0]) / 1000)
    return m
