"""Methods from their spellings: `performer:features=512`, or a table with a `name`."""

import ast
import dataclasses
from collections.abc import Mapping
from typing import Any

from kattn.methods.base import Method
from kattn.methods.exact import Exact
from kattn.methods.linformer import Linformer
from kattn.methods.nystrom import Nystrom
from kattn.methods.performer import Performer
from kattn.methods.refined import Refined
from kattn.methods.reformer import Reformer

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Exact, Performer, Nystrom, Refined, Linformer, Reformer)
}

MethodLike = Method | str | Mapping[str, Any]


def parse_method(spelling: MethodLike) -> Method:
    """A method from `name:option=value,...`, from a table such as TOML's `[method]`, or from itself."""
    if isinstance(spelling, Method):
        return spelling
    if isinstance(spelling, str):
        name, _, rest = spelling.partition(":")
        options = dict(_option(item) for item in rest.split(",") if item.strip())
    elif isinstance(spelling, Mapping):
        options = dict(spelling)
        name = str(options.pop("name", ""))
    else:
        raise TypeError(f"a method is a value such as kattn.Performer(), or its spelling, not {spelling!r}")
    kind = METHODS.get(name.strip().lower())
    if kind is None:
        raise ValueError(f"unknown method {name!r}; choose from {', '.join(METHODS)}")
    known = [field.name for field in dataclasses.fields(kind)]
    for option in options:
        if option not in known:
            raise ValueError(f"{kind.name} has no option {option!r}; it takes {', '.join(known) or 'none'}")
    return kind(**options)


def method_table(method: Method) -> dict[str, Any]:
    """Every option by name, so that a saved method does not follow a later change of defaults."""
    return {"name": method.name, **dataclasses.asdict(method)}


def _option(item: str) -> tuple[str, Any]:
    name, equals, text = (part.strip() for part in item.partition("="))
    if not equals:
        raise ValueError(f"write a method's options as name=value, not {item!r}")
    try:
        return name, ast.literal_eval(text.capitalize())  # true and none, as well as True and None
    except (ValueError, SyntaxError):
        return name, text
