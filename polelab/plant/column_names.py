"""The standard columns of a test log, their units, and the headers that the lab reads as one of them."""

import math

_RAD_PER_DEG = math.pi / 180
UNIT_SCALES = frozendict(  # the factor from each unit to SI units and radians
    t={"s": 1.0, "ms": 1e-3, "us": 1e-6},
    x={"m": 1.0, "cm": 1e-2, "mm": 1e-3},
    x_dot={"m_s": 1.0, "cm_s": 1e-2, "mm_s": 1e-3},
    theta={"rad": 1.0, "deg": _RAD_PER_DEG, "mrad": 1e-3},
    theta_dot={"rad_s": 1.0, "deg_s": _RAD_PER_DEG, "mrad_s": 1e-3},
    force={"n": 1.0},
)
STANDARD_COLUMNS = "episode step t x x_dot theta theta_dot action force reward end".split()
_ALIASES = frozendict(  # of column names and of units
    episode=["ep"],
    step=["steps", "timestep"],
    t=["time"],
    x_dot=["xdot"],
    theta=["\u03b8", "angle", "pole_angle"],
    theta_dot=["thetadot"],
    s=["sec", "seconds"],
    rad=["radians"],
    deg=["degrees", "degree"],
)
KNOWN_HEADERS = frozendict(  # header: (standard name, unit), such as "time_sec": ("t", "s")
    (f"{name_alias}_{unit_alias}".strip("_"), (name, unit))
    for name in STANDARD_COLUMNS
    for name_alias in (name, *_ALIASES.get(name, ()))
    for unit in (*UNIT_SCALES.get(name, ()), "")
    for unit_alias in (unit, *_ALIASES.get(unit, ()))
)
