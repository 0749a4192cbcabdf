"""One converted layer, and the attention function that transformers calls for it."""

import functools
import warnings
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from kattn.conversion.hf import cache, exact
from kattn.conversion.hf.masks import Mask, describe_mask
from kattn.conversion.hf.request import OBSTACLES, UNDERSTOOD, Request, Result, as_result
from kattn.conversion.hf.source import eager_function, read_keywords
from kattn.conversion.layers import Layer
from kattn.methods.base import Method
from kattn.methods.graphs import stays_exact
from kattn.nn.mechanism import Mechanism
from kattn.runtime import in_graph, is_for_onnx, is_recorded, is_surely

IMPLEMENTATIONS = {"sdpa": "kattn", "eager": "kattn_eager"}
"""By the stock function that each falls back on, whose kind of mask a model may compute with."""

_LONGEST_DENSE = 16_384  # beyond this a dense mask takes gigabytes, too much for a baseline's sake


class Adapter(Mechanism):
    """Sits on a transformers attention module as `module.kattn`."""

    def __init__(self, layer: Layer, method: Method, reason: str | None, draw: int, original: str | None) -> None:
        super().__init__(method, layer.dim, layer.heads, draw=draw)
        self.heads, self.is_cross, self.reason = layer.heads, layer.is_cross, reason
        self.original = original  # the implementation that the model had
        # SDPA stands in for flash and flex attention where it can.
        needs_eager = original != "sdpa" and layer.obstacle in (OBSTACLES["softcap"], OBSTACLES["s_aux"])
        self.stock = "eager" if needs_eager or original in ("eager", None) else "sdpa"
        # Read from the model's code here, which torch.compile could not follow.
        kind: Any = type(layer.module)
        self.eager_function, sdpa = eager_function(kind), ALL_ATTENTION_FUNCTIONS["sdpa"]
        functions = {"sdpa": sdpa, "eager": self.eager_function or sdpa}
        self.unknown_keywords = {name: sorted(read_keywords(x) - UNDERSTOOD) for name, x in functions.items()}
        self.was_switched_on = False
        self.separate = False  # whether to keep packed documents apart where the stock model would not
        self.may_have_overlay = False  # whether its model can let blocks of tokens see each other
        self.number(draw)

    def number(self, index: int) -> None:
        """transformers renames module paths in saved files, so the projections' own name says whose they are."""
        held: Any = self._parameters if self.buffer in self._parameters else self._buffers
        self.index, name = index, f"projections_{index}"
        held[name] = held.pop(self.buffer)
        self.buffer = name

    @staticmethod
    def is_switched_on(config: Any) -> bool:
        return config._attn_implementation in IMPLEMENTATIONS.values()

    def extra_repr(self) -> str:
        return str(self.method) if self.reason is None else f"{self.method}: {self.reason}"

    def run(self, request: Request) -> Result:
        if not in_graph() and (state := cache.plain_step(request)):
            scale = request.arguments.get("scaling")
            return as_result(self.decode(request.query, request.key, request.value, scale, state))
        if isinstance(request.mask, Mask):
            request.mask.confirm(may_have_overlay=self.may_have_overlay)
        if self._is_short_step(request):
            return exact.stock(request)
        if self.separate and not is_for_onnx():
            request.separate_documents()
        request.resolve_causality()
        if not is_recorded() and (options := cache.resume(request)):
            options["dropout_p"] = request.arguments.get("dropout") or 0.0
            result = as_result(self.compute(request.query, request.key, request.value, **options))
        elif obstacle := request.obstacle(request.key.shape[2]) or self._misfit(request):
            result = self._exactly(request, obstacle)
        elif self.observer is not None:
            result = as_result(self._observed(request))
        else:
            result = self._by_method(request)
        return result

    def _is_short_step(self, request: Request) -> bool:
        """Decoding after few tokens, which every route below would leave to the model's own function, more slowly."""
        query, key, method = request.query, request.key, self.method
        if in_graph() or query.shape[-2] != 1 or self.observer is not None:
            return False
        is_causal = getattr(request.module, "is_causal", False)
        return is_causal and not cache.is_watching(request) and key.shape[-2] <= method.plain_length(query)

    def _misfit(self, request: Request) -> str | None:
        """Why this layer's own method cannot take a request that others might."""
        query, key = request.query, request.key
        if request.is_causal and is_surely(query.shape[2] > key.shape[2]):
            return "it has more causal queries than keys"
        heads_differ = self.method.learns and (query.shape[1], key.shape[1]) != self.heads
        if getattr(self, self.buffer) is not None and (query.shape[3] != self.dim or heads_differ):
            return "its heads are not of the size that its config gives"
        return self.method.refusal(is_causal=request.is_causal)

    def _exactly(self, request: Request, obstacle: str) -> Result:
        query, key = request.query, request.key
        if not (self.method.is_exact or in_graph() or self.method.runs_exact(query, key, is_causal=request.is_causal)):
            warnings.warn(f"{self.method.name} ran exact attention in a converted layer: {obstacle}", stacklevel=1)
        is_timing_stock = self.observer is not None and query.shape[2] <= _LONGEST_DENSE
        return exact.stock(request) if is_timing_stock else exact.past_obstacle(request)

    def _by_method(self, request: Request) -> Result:
        tensors, options = request.for_method()
        state = None if is_recorded() else cache.begin(request, options)
        is_exact = (
            self.method.is_exact
            or self.method.exact_reason(independent_queries=options["independent_queries"])
            or stays_exact(self.method, *tensors[:2], is_causal=options["is_causal"])
        )
        if state is None and is_exact and exact.is_short(request):
            return exact.stock(request)
        out = self.compute(*tensors, **options, state=state, dropout_p=request.arguments.get("dropout") or 0.0)
        return as_result(exact.as_stock(request, out))

    def _observed(self, request: Request) -> Tensor:
        assert self.observer is not None
        tensors, options = request.for_method()

        def baseline() -> Tensor:
            if request.query.shape[2] > _LONGEST_DENSE or self.stock == "eager":
                return exact.as_stock(request, self.compute(*tensors, **options))
            return exact.stock(request)[0].transpose(1, 2)

        # Errors are measured, and features fitted, on real tokens alone.
        is_self = tensors[0].shape[2] == tensors[1].shape[2] and not self.is_cross
        return self.observer(*tensors, options | {"query_mask": options["key_mask"] if is_self else None}, baseline)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **arguments: Any
) -> Result:
    adapter = getattr(module, "kattn", None)
    if adapter is None:
        raise RuntimeError(
            f"this {type(module).__name__} is set to kattn's attention but was not converted; "
            "call kattn.convert on the model, or kattn.register() before loading it"
        )
    return adapter.run(Request(module, query, key, value, attention_mask, arguments, adapter.stock, adapter.is_cross))


for _stock, _name in IMPLEMENTATIONS.items():
    AttentionInterface.register(_name, _attention)
    AttentionMaskInterface.register(_name, functools.partial(describe_mask, _stock))
