"""Converting `kattn.Attention`."""

from typing import Self

from torch import nn

from kattn.conversion.layers import Layer
from kattn.methods.base import Method
from kattn.nn.attention import Attention
from kattn.nn.mechanism import Mechanism

_ORIGINAL = "_kattn_original"


class OwnLayer(Layer):
    @classmethod
    def describe(cls, path: str, modules: dict[str, nn.Module]) -> Self | None:
        module = modules[path]
        if not isinstance(module, Attention):
            return None
        in_causal_block = getattr(modules[path.rpartition(".")[0]], "is_causal", False) is True
        return cls(path, module, module.head_dim, module.heads, is_causal=in_causal_block)

    @property
    def mechanism(self) -> Mechanism:
        return self.module.mechanism

    def attach(self, method: Method, reason: str | None, draw: int) -> None:
        if method != self.mechanism.method:
            self.detach()
        if method != self.mechanism.method:
            vars(self.module)[_ORIGINAL] = self.mechanism
            self.module.mechanism = Mechanism(method, self.dim, self.heads, draw=draw).to(self.device)

    def detach(self) -> None:
        if _ORIGINAL in vars(self.module):
            self.module.mechanism = vars(self.module).pop(_ORIGINAL).to(self.module.out_proj.weight.device)
