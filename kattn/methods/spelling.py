"""Methods from their spellings: `performer:features=512`, or a table with a `name`."""

import ast
import dataclasses
from collections.abc import Mapping
from typing import Any

from kattn.methods.base import Method
from kattn.methods.exact import Exact
from kattn.methods.hybrid import Hybrid
from kattn.methods.linformer import Linformer
from kattn.methods.nystrom import Nystrom
from kattn.methods.performer import Performer
from kattn.methods.refined import Refined
from kattn.methods.reformer import Reformer
from kattn.methods.window import Window

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Exact, Performer, Nystrom, Refined, Window, Hybrid, Linformer, Reformer)
}

MethodLike = Method | str | Mapping[str, Any]


def parse_method(spelling: MethodLike) -> Method:
    """A method from `name:option=value,...`, from a table such as TOML's `[method]`, or from itself."""
    if isinstance(spelling, Method):
        return spelling
    if isinstance(spelling, str):
        name, _, rest = spelling.partition(":")
        options = dict(_option(item) for item in _items(rest) if item.strip())
    elif isinstance(spelling, Mapping):
        options = dict(spelling)
        name = str(options.pop("name", ""))
    else:
        raise TypeError(f"a method is a value such as kattn.Performer(), or its spelling, not {spelling!r}")
    kind = METHODS.get(name.strip().lower())
    if kind is None:
        raise ValueError(f"unknown method {name!r}; choose from {', '.join(METHODS)}")
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for option in options:
        if option not in fields:
            raise ValueError(f"{kind.name} has no option {option!r}; it takes {', '.join(fields) or 'none'}")
    if missing := [x for x, field in fields.items() if field.default is dataclasses.MISSING and x not in options]:
        raise ValueError(f"{kind.name} needs the options {', '.join(missing)}")
    return kind(**{x: _inner(value) if fields[x].type is Method else value for x, value in options.items()})


def method_table(method: Method) -> dict[str, Any]:
    """Every option by name, so that a saved method does not follow a later change of defaults."""

    def as_json(x: Any) -> Any:
        return method_table(x) if isinstance(x, Method) else list(x) if isinstance(x, tuple) else x

    return {"name": method.name, **{x.name: as_json(getattr(method, x.name)) for x in dataclasses.fields(method)}}


def _inner(spelling: MethodLike) -> Method:
    """A method that is another's option."""
    return parse_method(spelling.removeprefix("(").removesuffix(")") if isinstance(spelling, str) else spelling)


def _items(text: str) -> list[str]:
    """What lies between the commas that are outside brackets."""
    items: list[str] = []
    for piece in text.split(","):
        is_open = bool(items) and items[-1].count("(") > items[-1].count(")")
        items.append(f"{items.pop()},{piece}" if is_open else piece)
    return items


def _option(item: str) -> tuple[str, Any]:
    name, equals, text = (part.strip() for part in item.partition("="))
    if not equals:
        raise ValueError(f"write a method's options as name=value, not {item!r}")
    try:
        return name, ast.literal_eval(text.capitalize())  # true and none, as well as True and None
    except (ValueError, SyntaxError):
        return name, text
