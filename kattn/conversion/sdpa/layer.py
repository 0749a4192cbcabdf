"""A module that calls SDPA, as a layer to convert."""

import re
from typing import Any, Self

from torch import nn

from kattn.conversion.layers import NOT_CONVERTED, Layer, ancestors, first_size
from kattn.conversion.sdpa.interception import Router
from kattn.conversion.sdpa.reach import reaching_methods
from kattn.conversion.sdpa.wrapping import FUSED, router_of, unwrap, wrap
from kattn.methods.base import Heads, Method

_CROSS = re.compile(r"(^|[._ ])(x|cross_?|enc(oder)?_(dec(oder)?_)?|src_)att", re.IGNORECASE)
_HEAD_COUNTS = ("num_heads", "heads", "n_heads", "n_head", "nhead", "num_attention_heads")
_GROUP_COUNTS = ("num_kv_heads", "num_key_value_heads", "kv_heads", "n_kv_heads", "n_kv_head")
_HEAD_SIZES = ("head_dim", "dim_head", "head_size", "d_head", "d_k", "attention_head_size")
_WIDTHS = ("inner_dim", "embed_dim", "hidden_size", "d_model", "n_embd", "dim")


class SdpaLayer(Layer):
    """A module whose own code can reach `scaled_dot_product_attention`, or an `nn.MultiheadAttention`."""

    @classmethod
    def describe(cls, path: str, modules: dict[str, nn.Module]) -> Self | None:
        module = modules[path]
        if router_of(module) is None and not reaching_methods(module):
            return None
        around = ancestors(path, modules)[:1]
        # The nearest names only: diffusers' CrossAttnDownBlock2D holds self-attention too.
        names = ".".join(path.split(".")[-2:]) if _is_inner(module) else path.rpartition(".")[2]
        is_cross = (
            getattr(module, "is_cross_attention", False) is True
            or _CROSS.search(names) is not None
            or any(isinstance(x, nn.TransformerDecoderLayer) and x.multihead_attn is module for x in around)
        )
        heads, dim = _sizes((module, *around) if _is_inner(module) else (module,))
        return cls(path, module, dim, heads, is_cross=is_cross)

    @property
    def mechanism(self) -> Router | None:
        return router_of(self.module)

    def attach(self, method: Method, reason: str | None, draw: int) -> None:
        if reason == NOT_CONVERTED:
            self.detach()
            return
        old, new = self.mechanism, Router(self, method, reason, draw).to(self.device)
        if old is not None and old.method == method:
            new.projections = old.projections
        # A Sequential would call a new child.
        (vars(self.module) if isinstance(self.module, nn.Sequential) else self.module._modules)["kattn"] = new

    def detach(self) -> None:
        if self.mechanism is not None:
            del self.module.kattn

    def idle_reason(self, method: Method) -> str | None:
        router = self.mechanism
        return super().idle_reason(method) or (None if router is None or router.was_used else router.obstacle)

    @classmethod
    def settle(cls, model: nn.Module) -> None:
        modules = dict(model.named_modules())
        routers = {path: router for path, module in modules.items() if (router := router_of(module)) is not None}
        for module in modules.values():
            unwrap(module)
        for path, router in routers.items():
            module, around = modules[path], ancestors(path, modules)
            router._forward_pre_hooks.clear()
            if isinstance(module, nn.MultiheadAttention) and not around:
                router.register_forward_pre_hook(_unfuse)
            hosts: list[nn.Module] = [x for x in around if isinstance(x, FUSED)]
            if _is_inner(module):  # the inputs that tell cross-attention are those of the module that projects them
                hosts += [x for x in around if not _is_inner(x) and type(x).forward is not nn.Module.forward][:1]
            for host in hosts:
                if router_of(host) is None:
                    wrap(host, ("forward",))
            wrap(module, reaching_methods(module) or ("forward",))


def _unfuse(*_: Any) -> None:
    """A TransformerEncoderLayer, which was not converted, leaves its fast path if any module inside has a hook."""


def _is_inner(module: nn.Module) -> bool:
    """Whether it is given queries, keys and values, having no weights to make them with."""
    return all(name.startswith("kattn.") for name, _ in module.named_parameters())


def _sizes(owners: tuple[nn.Module, ...]) -> tuple[Heads, int]:
    """A guess. Where it proves wrong, random projections are drawn from the method's seed for each call's width."""
    heads = first_size(owners, _HEAD_COUNTS) or 1
    linears = (x.in_features for owner in owners for x in owner.children() if isinstance(x, nn.Linear))
    width = first_size(owners, _WIDTHS) or next(linears, heads)
    return (heads, first_size(owners, _GROUP_COUNTS) or heads), first_size(owners, _HEAD_SIZES) or max(
        width // heads, 1
    )
