"""From which length a method beats exact attention on the device at hand."""

import functools
from typing import Any

from torch import Tensor

from kattn.measuring.comparison import SHORTEST, Tensors, sdpa, shortened
from kattn.measuring.resources import timed
from kattn.measuring.verdict import WORTHWHILE
from kattn.methods.base import Method
from kattn.methods.functional import attention


def pays_from(tensors: Tensors, options: dict[str, Any], method: Method) -> int | None:
    """The shortest halving of a self-attention call down to which `method` wins, or None if it loses on the whole.

    One row is timed: a call's fixed costs weigh most there, so a larger batch pays too.
    """
    query, key, value = (x[:1] for x in tensors)
    options = {name: x[:1] if isinstance(x, Tensor) else x for name, x in options.items()}
    length, found = key.shape[2], None
    while query.shape[2] == key.shape[2] and length > SHORTEST:
        start, cut = shortened((query, key, value), options, length)
        seconds = []
        for run in (functools.partial(sdpa, start, cut), functools.partial(attention, *start, method, **cut)):
            run()  # a GPU picks or builds a kernel for each new shape
            seconds.append(timed(run, query.device, at_least=0.05)[1])
        if seconds[0] < WORTHWHILE * seconds[1]:
            break
        length, found = length // 2, length
    return found
