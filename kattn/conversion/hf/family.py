"""The models around a module, and the configs inside it."""

import copy
import gc
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


def outermost(module: nn.Module) -> list[nn.Module]:
    """The largest transformers models that `module` is a part of, or else itself.

    It is their configs that get saved. A module has no link to its parent, so only the garbage collector knows them.
    """
    if not any(_is_table_of_modules(holder) for holder in gc.get_referrers(module)):
        return [module]
    models = [x for x in gc.get_objects() if issubclass(type(x), PreTrainedModel) and "_modules" in vars(x)]
    owners = [x for x in models if module in x.modules()]
    return [x for x in owners if not any(x is not other and x in other.modules() for other in owners)] or [module]


def _is_table_of_modules(holder: object) -> bool:
    return isinstance(holder, dict) and all(x is None or issubclass(type(x), nn.Module) for x in list(holder.values()))


def configs(model: nn.Module) -> list[Any]:
    """Every distinct config. Some models give their parts copies."""
    found = {id(c): c for module in model.modules() for c in vars(module).values() if isinstance(c, PreTrainedConfig)}
    return list(found.values())


def detach_configs(model: nn.Module) -> None:
    """Give the model configs of its own, so that others built from the same objects do not switch with it."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                setattr(module, name, copy.deepcopy(value, memo))
