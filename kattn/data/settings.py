"""Validated dataclasses from the tables of a config file."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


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
        elif wanted is list and isinstance(value, str):
            value = [value]
        if type(value) is not wanted or (wanted is list and not all(isinstance(item, str) for item in value)):
            raise ValueError(f"{section}.{name} must be of type {wanted.__name__}, not {value!r}")
        if "choices" in limits and value not in limits["choices"]:
            raise ValueError(f"{section}.{name} must be one of {', '.join(limits['choices'])}, not {value!r}")
        if "least" in limits and not limits["least"] <= value <= limits["most"]:
            bounds = f"at least {limits['least']}" + (
                f" and at most {limits['most']}" if limits["most"] < 2**62 else ""
            )
            raise ValueError(f"{section}.{name} must be {bounds}, not {value}")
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
