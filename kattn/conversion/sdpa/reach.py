"""Which of a module's methods can reach SDPA, read from their code: its inputs cannot be guessed."""

import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch.nn.functional as F
from torch import nn

_TARGETS = (F.scaled_dot_product_attention, F.multi_head_attention_forward)
# diffusers' dispatcher picks its function from a registry when it runs.
_NAMES = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward", "dispatch_attention_fn"})
_CLOSED = frozenset({"torch", "kattn", "numpy", "einops", "builtins"})  # packages that are not looked into
_DEPTH, _MOST_ITEMS = 6, 64


def reaching_methods(module: nn.Module) -> tuple[str, ...]:
    """Calls of its submodules do not count: each answers for itself."""
    if isinstance(module, nn.MultiheadAttention):
        return ("forward",)
    kind: Any = type(module)
    found = [name for name, method in _methods(kind) if _reaches(method, module, _DEPTH, set())]
    if "forward" not in found and _reaches(vars(module).get("forward"), module, _DEPTH, set()):
        found.append("forward")
    return tuple(found)


@functools.lru_cache(1024)
def _methods(kind: type) -> list[tuple[str, Any]]:
    owners = [owner for owner in kind.__mro__ if "forward" in vars(owner) and not _is_closed(owner)]
    names = dict.fromkeys(name for owner in owners for name in vars(owner) if not name.startswith("__"))
    return [(name, x) for name in names if isinstance(x := inspect.getattr_static(kind, name), FunctionType)]


def _is_closed(x: Any) -> bool:
    home = x.__name__ if inspect.ismodule(x) else getattr(x, "__module__", None)
    return isinstance(home, str) and home.partition(".")[0] in _CLOSED


def _reaches(x: Any, owner: Any, depth: int, seen: set[int], names: Iterable[str] = ()) -> bool:
    """Whether calling `x`, or any of its attributes with these `names`, might call SDPA. `owner` is its `self`."""
    if any(x is target for target in _TARGETS):
        return True
    if x is None or not depth or isinstance(x, nn.Module | str | int | float):
        return False
    if isinstance(x, FunctionType):
        return _function_reaches(x, owner, depth, seen)
    if isinstance(x, MethodType | staticmethod | classmethod):
        return _reaches(x.__func__, getattr(x, "__self__", owner), depth, seen)
    if isinstance(x, functools.partial):
        parts: Iterable[Any] = [x.func, *x.args, *x.keywords.values()]
    elif isinstance(x, dict | list | tuple):
        parts = [] if len(x) > _MOST_ITEMS else list(dict.values(x)) if isinstance(x, dict) else x
    elif _is_closed(x if inspect.ismodule(x) or isinstance(x, type) else type(x)):
        return False
    else:
        owner, parts = x, _attributes(x, [*names, "__wrapped__", *(() if isinstance(x, type) else ["__call__"])])
    return any(_reaches(part, owner, depth - 1, seen, names) for part in parts)


def _function_reaches(function: FunctionType, owner: Any, depth: int, seen: set[int]) -> bool:
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return _reaches(function, owner, depth - 1, seen)
    if id(function) in seen or _is_closed(function):
        return False
    seen.add(id(function))
    names = _names(function.__code__)
    if _reaches_alone(function, depth):
        return True
    return owner is not None and any(_reaches(x, owner, depth - 1, seen, names) for x in _attributes(owner, names))


@functools.lru_cache(2**14)
def _reaches_alone(function: FunctionType, depth: int) -> bool:
    """Through its globals, closure and defaults, whoever its `self` is."""
    names = _names(function.__code__)
    held = [function.__globals__.get(name) for name in names]
    held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *_cells(function)]
    return bool(_NAMES & names) or any(_reaches(x, None, depth - 1, {id(function)}, names) for x in held)


def _cells(function: FunctionType) -> Iterator[Any]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            yield None if name == "__class__" else cell.cell_contents
        except ValueError:  # it is not filled yet
            continue


def _attributes(owner: Any, names: Iterable[str]) -> list[Any]:
    """Each definition of each name, since `super()` reaches those that are overridden. No property is run."""
    kind = owner if isinstance(owner, type) else type(owner)
    tables: list[Any] = [vars(base) for base in kind.__mro__ if not _is_closed(base)]
    tables.append(getattr(owner, "__dict__", {}))
    return [table[name] for table in tables for name in names if name in table]


@functools.lru_cache(2**14)
def _names(code: CodeType) -> frozenset[str]:
    texts = [x for x in code.co_consts if isinstance(x, str) and x.isidentifier() and "getattr" in code.co_names]
    inner = (_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return frozenset([*code.co_names, *texts]).union(*inner)
