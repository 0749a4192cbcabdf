"""Make inductor give CPU tensors the Triton kernels of FlexAttention that a GPU would get.

It rewrites private functions of torch 2.11 to 2.13, and fails plainly where they have changed.
"""

import importlib
import inspect
from typing import Any
from unittest import mock

import torch
import torch._inductor.lowering
import torch.nn.attention.flex_attention as interface
from torch._inductor import choices, config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.template_heuristics.triton import CUDAConfigHeuristic


def _rewrite(module: Any, name: str, old: str, new: str) -> None:
    source = inspect.getsource(inspect.unwrap(getattr(module, name)))
    assert old in source, f"{name} has changed"
    exec(source.replace(old, new), vars(module))


def as_on_a_gpu(capability: int, *, interpreted: bool) -> None:
    """If not `interpreted`, a kernel is launched as any other Triton kernel is, for `limits.compiling` to catch."""
    lowering: Any = importlib.import_module("torch._inductor.kernel.flex.flex_attention")
    _rewrite(lowering, "flex_attention", 'query.get_device().type == "cpu"', "False")
    _rewrite(interface, "_apply_kernel_options", '== "cpu"', "is None")
    interface._validate_device = lambda *_: None
    config.cpu_backend, config.force_disable_caches, config.compile_threads = "triton", True, 1
    torch.utils._triton.triton_hash_with_backend = lambda: ""
    torch.cuda.get_device_capability = lambda *_: divmod(capability, 10)
    choices.InductorChoices.get_config_heuristics = lambda *_: CUDAConfigHeuristic()
    select = lowering.autotune_select_algorithm

    def first_choice(name: str, found: list[Any], *arguments: Any, **options: Any) -> Any:
        with config.patch(max_autotune=False):  # kattn's options make them all alike
            return select(name, found[:1], *arguments, **options)

    def launch(tuner: Any, *arguments: Any, **_: Any) -> None:
        own = tuner.configs[0]
        count = len(tuner.fn.arg_names) - len(own.kwargs)
        tuner.fn[(1,)](*arguments[:count], **own.kwargs, num_warps=own.num_warps, num_stages=own.num_stages)

    lowering.autotune_select_algorithm = first_choice
    if not interpreted:
        mock.patch.multiple(CachingAutotuner, precompile=lambda *_, **__: None, run=launch).start()
