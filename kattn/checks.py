"""Checks of users' options, with messages that name the option."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np


def require_integer(name: str, value: Any, least: int, most: int = 2**63 - 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    if value > most:
        raise ValueError(f"{name} must be at most {most:,}, not {value:,}")


def require_positive(name: str, value: Any, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= most or value == math.inf:
        limit = "" if most == math.inf else f" of at most {most}"
        raise ValueError(f"{name} must be a positive number{limit}, not {value!r}")


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")
