"""A hybrid has no formula of its own: each head has that of its method."""

from typing import Any


def method_of(method: Any, key_head: int) -> Any:
    return method.whole if key_head in method.heads else method.rest
