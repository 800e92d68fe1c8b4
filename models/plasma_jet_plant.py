"""A cold atmospheric plasma jet that heats a surface: the true plant, its linear model, and training data.

Bao, Chan, Mesbah and Velni print only the linear model. The plant is reconstructed from the model it was
identified from (Gidon, Graves and Mesbah, 2017), whose constants are those of a 14 kHz helium jet.

Temperatures are in °C, the power `P` in W, the flow `q` in slm, the gap in m and the dose in minutes.
"""

import functools

import casadi as ca
import numpy as np
import pandas as pd

DT = 0.5
STATES = {"Ts": (25, 42.5), "Tg": (20, 80), "dose": None}
INPUTS = {"P": (1.5, 8), "q": (1, 6)}
NOISE = {"Ts": 0.2, "Tg": 0.2}
GAP = 0.004

# The source rounds π and the ice point, and its figures are met only with the same rounding.
PI, ICE_POINT = 3.1416, 273.0
AMBIENT, PRESSURE, GAS_CONSTANT = 293.0, 101300.0, 8.314
GAS_HEAT_CAPACITY, MOLAR_MASS = 5193.1, 4.948e-3
RADIUS, TUBE_LENGTH, EMISSION = 1.5e-3, 0.01, 0.9
SURFACE_DENSITY, SURFACE_HEAT_CAPACITY, SURFACE_CONDUCTIVITY, SURFACE_DEPTH = 2800.0, 795.0, 1.43, 2e-4
FREQUENCY, PLASMA_CAPACITANCE, SHEATH_CAPACITANCE, RESISTANCE = 14000.0, 9.4003e-12, 2.8674e-10, 2.07911e6
LOOP_GAIN, LOOP_TIME = 0.268, 0.03

AREA = PI * RADIUS**2
SURFACE_LOSS = 2 * PI * SURFACE_DEPTH * SURFACE_CONDUCTIVITY
REACTANCE = (1 / PLASMA_CAPACITANCE + 1 / SHEATH_CAPACITANCE) / (2 * PI * FREQUENCY)


def nominal(Ts, Tg, dose, P, q):
    """The paper's linear model. The dose leaves out its 35 °C switch, which a solver cannot differentiate."""
    return {
        "Ts": 0.68 * Ts + 0.05 * Tg + 0.86 * P - 0.17 * q + 5.79048,
        "Tg": 0.69 * Ts + 0.20 * Tg + 6.19 * P - 12.10 * q + 35.31182,
        "dose": dose + 2 ** (Ts - 43) * DT / 60,
    }


def dose_increment(Ts):
    """Cumulative equivalent minutes at 43 °C that one step adds. Below 35 °C it adds none."""
    return (Ts >= 35) * 2 ** (Ts - 43) * DT / 60


def _heat_transfer(q, gap):
    """Inlet heating in K/W, and the conductances in W/K of the flow, the jet's side and the surface."""
    density = PRESSURE * MOLAR_MASS / (GAS_CONSTANT * AMBIENT)
    speed = q / 60000 * (AMBIENT / ICE_POINT) / AREA
    efficiency = 0.4 + 0.07 * gap / GAP
    wall = 1.6 * speed**0.5
    decay = np.e ** (-wall * TUBE_LENGTH / (density * speed * GAS_HEAT_CAPACITY * RADIUS))
    profile = 1 - EMISSION + (2 * EMISSION - 1) * decay - EMISSION * decay**2
    heating = RADIUS * efficiency / (AREA * TUBE_LENGTH * wall) * profile
    flow = density * speed * GAS_HEAT_CAPACITY * AREA
    return heating, flow, 2 * PI * RADIUS * gap * 1.83 * speed**0.5, AREA * 50 * speed**0.8


def _kilovolts_per_root_watt(power, heating):
    resistance = 0.9 * RESISTANCE * (AMBIENT + heating * power) / 340
    return (2 * (resistance**2 + REACTANCE**2) / resistance) ** 0.5 / 1000


def steady_state(P, q, gap=GAP):
    """The state that inputs held for ever lead to, with no dose yet. `z` is the power loop's integral."""
    heating, flow, side, contact = _heat_transfer(q, gap)
    gas_rise = heating * P * flow / (flow + side)
    return {
        "Ts": AMBIENT - ICE_POINT + gas_rise * contact / (contact + SURFACE_LOSS),
        "Tg": AMBIENT - ICE_POINT + gas_rise,
        "dose": 0.0,
        "z": LOOP_TIME * P**0.5 * _kilovolts_per_root_watt(P, heating),
    }


START = steady_state(3.53696, 2.21538)


@functools.cache
def _integrator(duration):
    Ts, Tg, z, root_power, set_point, q, gap = ca.vertsplit(ca.SX.sym("jet", 7))
    heating, flow, side, contact = _heat_transfer(q, gap)
    # With √P as the unknown, the circuit has only the root with a positive voltage.
    power = root_power**2
    voltage = LOOP_GAIN * (set_point - power) + z / LOOP_TIME
    gas_rise, surface_rise = Tg + ICE_POINT - AMBIENT, Ts + ICE_POINT - AMBIENT
    gas_mass = PRESSURE * MOLAR_MASS / (GAS_CONSTANT * (Tg + ICE_POINT)) * gap * AREA
    surface_mass = SURFACE_DENSITY * AREA * SURFACE_DEPTH
    dae = {
        "x": ca.vertcat(Ts, Tg, z),
        "z": root_power,
        "p": ca.vertcat(set_point, q, gap),
        "ode": ca.vertcat(
            (contact * (Tg - Ts) - SURFACE_LOSS * surface_rise) / (surface_mass * SURFACE_HEAT_CAPACITY),
            (flow * (heating * power - gas_rise) - side * gas_rise) / (gas_mass * GAS_HEAT_CAPACITY),
            set_point - power,
        ),
        "alg": voltage - root_power * _kilovolts_per_root_watt(power, heating),
    }
    return ca.integrator("jet", "idas", dae, 0, duration, {"reltol": 1e-6, "abstol": 1e-7})


def plant(state, inputs, *, gap=GAP, duration=DT):
    """The true state one step later. Without `z` in `state`, the power loop starts settled."""
    P, q = inputs["P"], inputs["q"]
    z = state["z"] if "z" in state else steady_state(P, q, gap)["z"]
    end = _integrator(duration)([state["Ts"], state["Tg"], z], [P**0.5], [P, q, gap], [], [], [], [])[0]
    Ts, Tg, z = end.nonzeros()
    return {"Ts": Ts, "Tg": Tg, "dose": state.get("dose", 0.0) + dose_increment(state["Ts"]), "z": z}


def jittering_plant(state, inputs, rng):
    """The jet in an unsteady hand: the gap is drawn anew in 3–5 mm at every step."""
    return plant(state, inputs, gap=rng.uniform(0.003, 0.005))


def generate_log(steps=22_366, *, seed=0, noise=0.2, max_power=8.0, jitter=False, gap=GAP):
    """A record of `steps` transitions under random inputs: a row a sample, its inputs acting until the next.

    Inputs are uniform in their box, less those that would settle above Tg = 90 °C, and are held for 1–10
    steps or until Ts passes 45 °C. Sensor noise of standard deviation `noise` is added once to the record.
    """
    rng = np.random.default_rng(seed)
    state, rows, hold = steady_state(3.0, 2.0), [], 0
    for _ in range(steps + 1):
        if hold == 0 or state["Ts"] > 45:
            inputs, hold = _draw_inputs(rng, max_power), rng.integers(1, 11)
        rows.append((state["Ts"], state["Tg"], state["dose"], inputs["P"], inputs["q"]))
        state = jittering_plant(state, inputs, rng) if jitter else plant(state, inputs, gap=gap)
        hold -= 1
    log = pd.DataFrame(rows, columns=[*STATES, *INPUTS])
    log[["Ts", "Tg"]] += rng.normal(0, noise, (len(log), 2))
    return log


def mismatch_data(log):
    """Inputs X and the linear model's one-step error Y, for the two temperatures."""
    X = log[["Ts", "Tg", "P", "q"]].iloc[:-1]
    predicted = pd.DataFrame(nominal(dose=0.0, **X))
    X.attrs["time_order"] = "index"
    return X, (log.shift(-1).iloc[:-1] - predicted)[["Ts", "Tg"]]


def _draw_inputs(rng, max_power):
    while True:
        inputs = {"P": rng.uniform(INPUTS["P"][0], max_power), "q": rng.uniform(*INPUTS["q"])}
        if steady_state(**inputs)["Tg"] <= 90:
            return inputs


def random_start(rng):
    """A steady state, drawn at random from those within the limits."""
    while True:
        state = steady_state(**_draw_inputs(rng, INPUTS["P"][1]))
        if all(STATES[name][0] <= state[name] <= STATES[name][1] for name in ("Ts", "Tg")):
            return state
