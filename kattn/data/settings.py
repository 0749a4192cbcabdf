"""Validated dataclasses from the tables of a config file."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from kattn.checks import require_choice, require_integer

T = TypeVar("T")
MOST_LENGTH = 2**20  # tokens a row
MOST_GENERATED = 2**30  # tokens of a task that makes its own rows


def from_table(kind: type[T], table: Mapping[str, Any], section: str) -> T:
    """Checks names and types, and numbers against the `least` and `most` in their fields' metadata."""
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    hints, values = typing.get_type_hints(kind), {}
    for name, value in table.items():
        if name not in fields:
            raise ValueError(f"unknown key {section}.{name}; [{section}] takes {', '.join(fields)}")
        wanted, limits = typing.get_origin(hints[name]) or hints[name], fields[name].metadata
        if wanted is float and type(value) is int:
            value = float(value)
        elif wanted is list and isinstance(value, str | list):
            value = [value] if isinstance(value, str) else [str(x) if type(x) in (int, float) else x for x in value]
        if type(value) is not wanted or (wanted is list and not all(isinstance(item, str) for item in value)):
            raise ValueError(f"{section}.{name} must be of type {wanted.__name__}, not {value!r}")
        if "choices" in limits:
            require_choice(f"{section}.{name}", value, limits["choices"])
        elif wanted is int:
            require_integer(f"{section}.{name}", value, limits["least"], limits["most"])
        elif wanted is float and not limits["least"] <= value <= limits["most"]:
            most = f" and at most {limits['most']}" if limits["most"] < 2**62 else " and finite"
            raise ValueError(f"{section}.{name} must be at least {limits['least']}{most}, not {value}")
        values[name] = value
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{section}.{name} is required")
    return kind(**values)


def number(default: Any, least: float = 1, most: float = 2**62) -> Any:
    return dataclasses.field(default=default, metadata={"least": least, "most": most})


def choice(*choices: str) -> Any:
    """The first is the default."""
    return dataclasses.field(default=choices[0], metadata={"choices": choices})
