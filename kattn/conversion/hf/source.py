"""What can only be learned from a model's code. Capability flags are unreliable, and its inputs cannot be guessed."""

import ast
import functools
import inspect
import re
import sys
import textwrap
from collections.abc import Callable
from typing import Any

from torch import nn


def words(module: nn.Module) -> frozenset[str]:
    """The names and strings in a module's forward."""
    return _words(type(module).forward)


@functools.cache
def _words(function: Callable[..., Any]) -> frozenset[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return frozenset()
    return frozenset({*code.co_names, *code.co_varnames, *(c for c in code.co_consts if isinstance(c, str))})


@functools.cache
def mentions(python_module: str, word: str) -> bool:
    try:
        return word in inspect.getsource(sys.modules[python_module])
    except (KeyError, OSError, TypeError):  # with no source, it might
        return True


@functools.cache
def eager_function(module_class: Any) -> Callable[..., Any] | None:
    """The default that a layer gives to `get_interface`. No registry holds it, and its name varies."""
    forward = inspect.unwrap(module_class.forward)
    named = (forward.__globals__.get(name) for name in forward.__code__.co_names if "eager" in name)
    return next(filter(callable, named), None)


@functools.cache
def read_keywords(function: Callable[..., Any]) -> frozenset[str]:
    """What an attention function may read beside its module, three tensors and mask: by name, or from its kwargs."""
    constants = getattr(getattr(inspect.unwrap(function), "__code__", None), "co_consts", ())
    return frozenset([*list(inspect.signature(function).parameters)[5:], *(c for c in constants if isinstance(c, str))])


@functools.cache
def passed_keywords(module_class: Any) -> frozenset[str]:
    """What a layer passes by name to the function that it takes from the attention interface."""
    nodes = _nodes(module_class)
    holders = {
        ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign) and "ALL_ATTENTION_FUNCTIONS" in ast.unparse(node)
    }
    calls = (node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in holders)
    return frozenset(keyword.arg for call in calls for keyword in call.keywords if keyword.arg)


@functools.cache
def tests_mask_type(module_class: Any) -> bool:
    """Whether a layer asks if its mask is a tensor, and so would skip what it does to one."""
    calls = (node for node in _nodes(module_class) if isinstance(node, ast.Call))
    return any(re.fullmatch(r"isinstance\(\w*mask, torch\.Tensor\)", ast.unparse(call)) for call in calls)


def _nodes(module_class: Any) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(module_class.forward)))))
    except (OSError, SyntaxError):  # with no source, the checks on each call remain
        return []
