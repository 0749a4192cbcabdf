"""The choice of backend for primitives whose torch form is plain enough for autograd and graphs to follow."""

from typing import Any

from torch import Tensor

from kattn import backends
from kattn.backends.torch import groups, inverse, linear, nearest
from kattn.runtime import can_branch, needs_grad

_PLAIN = {"groups": groups, "inverse": inverse, "linear": linear, "nearest": nearest}


def kernels_for(primitive: str, x: Tensor, other: Tensor, *, has_backward: bool = False, **facts: Any) -> Any:
    if not can_branch(x) or (needs_grad(x, other) and not has_backward):
        return _PLAIN[primitive]
    return backends.find(primitive, backends.current(), x, other, other, **facts)
