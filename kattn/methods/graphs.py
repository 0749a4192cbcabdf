"""Attention as one node of a graph, for methods that choose from their data or their length.

torch.compile, torch.export and torch.jit.trace record the node, and the choice is made whenever it runs.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kattn import backends
from kattn.methods.base import Method
from kattn.runtime import is_for_onnx, is_recorded, is_surely, needs_grad

_BOUNDS = tuple(2**n for n in range(4, 15))


def stays_exact(method: Method, query: Tensor, key: Tensor, *, is_causal: bool) -> bool:
    """`method.runs_exact`, at every length that a recording of this call could be given."""
    if not is_recorded():
        return method.runs_exact(query, key, is_causal=is_causal)
    if torch.jit.is_tracing():
        return False
    longest = next((n for n in _BOUNDS if is_surely(query.shape[2] <= n) and is_surely(key.shape[2] <= n)), None)
    return longest is not None and is_exact_up_to(method, longest, query.device, is_causal=is_causal)


def is_exact_up_to(method: Method, length: int, device: torch.device | str, *, is_causal: bool) -> bool:
    like = torch.empty(0, 0, length, 0, device=device)
    return method.runs_exact(like, like, is_causal=is_causal)


def needs_node(method: Method, query: Tensor, key: Tensor, *, is_causal: bool, is_packed: bool, masked: bool) -> bool:
    """Whether tracing through the call would break the graph, or fix a choice that other inputs would make anew."""
    if is_packed:
        found = True
    elif method.is_exact or stays_exact(method, query, key, is_causal=is_causal):
        is_square = is_surely(query.shape[2] == key.shape[2])
        found = is_recorded() and not is_for_onnx() and is_causal and (masked or not is_square)
    elif torch.jit.is_tracing() and not is_for_onnx():
        found = True
    else:
        found = not method.splits and (is_recorded() or method.chooses)
    if found and is_for_onnx():
        raise ValueError(
            "ONNX cannot keep packed documents apart; export with an attention_mask and no segment_ids"
            if is_packed
            else f"{method} chooses its work from each input, which ONNX cannot express. Use torch.export, or "
            "kattn.restore(model) for exact attention, or a model trained with Performer() or Nystrom()"
        )
    return found


def dropped(value: Tensor, dropout_p: float) -> Tensor:
    """Dropout on the weights, where they are never formed: all of a head's queries lose the same keys."""
    return value * F.dropout(value.new_ones(*value.shape[:3], 1), dropout_p)


class Node:
    """`fn` as the custom op `kattn::name`. It takes `kattn.attention`'s keywords. A backward pass runs it again."""

    def __init__(self, name: str, fn: Callable[..., Tensor]) -> None:
        def run(tensors: list[Tensor], names: str, method: str, is_causal: bool, *rest: Any) -> Tensor:
            scale, independent, backend = rest
            options = {"method": method, "is_causal": is_causal, "scale": scale, "independent_queries": independent}
            with backends.backend(backend), torch.autocast(tensors[0].device.type, enabled=False):
                return fn(**dict(zip(names.split(), tensors)), **options).transpose(1, 2)

        def forward(tensors: list[Tensor], trains: bool, *options: Any) -> Tensor:
            # With gradients on if they will be wanted, or it might take another backend than they do.
            with _differentiable(tensors, [trains and n < 3 for n in range(len(tensors))]) as leaves:
                return run(leaves, *options).detach().contiguous()

        def backward(grad: Tensor, tensors: list[Tensor], wanted: list[bool], *options: Any) -> list[Tensor]:
            with _differentiable(tensors, wanted) as leaves:
                chosen = [x for x in leaves if x.requires_grad]
                grads = torch.autograd.grad(run(leaves, *options), chosen, grad, materialize_grads=True)
            return [x.clone(memory_format=torch.contiguous_format) for x in grads]

        def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            ctx.save_for_backward(*inputs[0])
            ctx.options = inputs[2:]

        def differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
            wanted = list(ctx.needs_input_grad[0])
            grads = iter(gradient(grad, list(ctx.saved_tensors), wanted, *ctx.options))
            return [next(grads) if is_wanted else None for is_wanted in wanted], None, *(None for _ in ctx.options)

        shared = "str names, str method, bool is_causal, float? scale, bool? independent_queries, str backend"
        schemas = (
            f"(Tensor[] tensors, bool trains, {shared}) -> Tensor",
            f"(Tensor grad, Tensor[] tensors, bool[] wanted, {shared}) -> Tensor[]",
        )
        define: Any = torch.library.custom_op
        op = define(f"kattn::{name}", forward, mutates_args=(), schema=schemas[0])
        gradient = define(f"kattn::{name}_backward", backward, mutates_args=(), schema=schemas[1])
        op.register_fake(_fake_output)
        gradient.register_fake(_fake_gradients)
        op.register_autograd(differentiate, setup_context=keep)
        self.op = getattr(torch.ops.kattn, name).default

    def __call__(
        self,
        method: Method,
        tensors: dict[str, Tensor | None],
        is_causal: bool,
        scale: float | None,
        independent_queries: bool | None,
        backend: str,
        dropout_p: float,
    ) -> Tensor:
        """`tensors` begin with the query, the key and the value."""
        given = {name: x for name, x in tensors.items() if x is not None}
        if dropout_p:  # outside the node, so that its backward pass drops the same keys
            given["value"] = dropped(given["value"], dropout_p)
        trains = needs_grad(*given.values()) and not is_recorded()
        options = is_causal, None if scale is None else _fixed(float(scale)), independent_queries
        chosen = backends.current() if backend == "auto" else backend
        return self.op(list(given.values()), trains, " ".join(given), _in_full(method), *options, chosen).transpose(
            1, 2
        )


def _in_full(method: Method) -> str:
    """Every option is spelled out, so that a saved graph does not follow a later change of defaults."""
    options = [
        f"{name}=({_in_full(x)})" if isinstance(x, Method) else f"{name}={_fixed(x)}"
        for name, x in method.__dict__.items()
    ]
    return method.name + ":" + ",".join(options)


def _fixed(option: Any) -> Any:
    """torch.compile may have made a number symbolic."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(option, tuple):
        return "(" + ",".join([f"{_fixed(x)}" for x in option]) + ")"
    return guard_scalar(option) if isinstance(option, int | float) else option


def _fake_output(tensors: list[Tensor], *_: Any) -> Tensor:
    batch, heads, length, _width = tensors[0].shape
    return tensors[0].new_empty(batch, length, heads, tensors[2].shape[3])


def _fake_gradients(grad: Tensor, tensors: list[Tensor], wanted: list[bool], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, is_wanted in zip(tensors, wanted) if is_wanted]


@contextlib.contextmanager
def _differentiable(tensors: list[Tensor], wanted: list[bool]) -> Iterator[list[Tensor]]:
    """The dispatcher switches autograd off inside an op."""
    if not any(wanted):
        with torch.no_grad():
            yield tensors
        return
    keys, include = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with include(keys.AutogradFunctionality, False), include(keys.ADInplaceOrView, False), torch.enable_grad():
        yield [x.detach().requires_grad_(is_wanted) for x, is_wanted in zip(tensors, wanted)]
