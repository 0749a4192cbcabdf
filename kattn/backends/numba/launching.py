"""Compiling kernels on first use, and running them on torch's threads."""

import contextlib
import ctypes
import functools
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.core import event
from torch import Tensor

from kattn.runtime import fresh

_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}  # reference counts cost atomics
_WORTH_A_THREAD = 2**19  # multiply-adds
_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _helper(**options: Any) -> Callable[[Any], Any]:
    def decorate(fn: Any) -> Any:
        dispatcher = numba.njit(no_cpython_wrapper=True, **_OPTIONS, **options)(fn)
        template = dispatcher.get_call_template
        # Numba would compile it again for each constant that it is called with.
        dispatcher.get_call_template = lambda args, named: template(tuple(map(numba.types.unliteral, args)), named)
        return dispatcher

    return decorate


function, inlined = _helper(), _helper(forceinline=True)


class Rows(NamedTuple):
    """A tensor [heads, tokens, width] with dense rows. Strides are in 32-bit words. The caller keeps it alive."""

    address: int
    head_stride: int
    stride: int
    width: int
    is_bf16: int = 0  # only for kernels that go through `read` and `write`


NO_ROWS = Rows(0, 0, 0, 0)


def dense(x: Tensor) -> Tensor:
    """`x` as `rows` takes it, in fp32."""
    x = x if x.dtype == torch.float32 else x.float()
    return x if x.stride(-1) == 1 else x.contiguous()


def readable(x: Tensor) -> Tensor:
    """`dense`, but bf16 stays if its rows are whole words."""
    if x.dtype != torch.bfloat16 or x.stride(-1) != 1:
        return dense(x)
    return dense(x) if any(n % 2 for n in (*x.stride()[:-1], x.shape[-1], x.data_ptr() // 2)) else x


def writable(dtype: torch.dtype, *shape: int) -> Tensor:
    """An empty result: in `dtype` if a kernel can write that, and otherwise in fp32."""
    if dtype == torch.bfloat16 and shape[-1] % 2 == 0:
        return fresh(*shape[:-1], shape[-1] // 2).view(dtype)
    return fresh(*shape)


def rows(x: Tensor) -> Rows:
    strides, is_bf16 = x.stride(), int(x.dtype == torch.bfloat16)
    return Rows(x.data_ptr(), strides[0] >> is_bf16, strides[1] >> is_bf16, x.shape[2], is_bf16)


class _Announcer(event.Listener):
    def on_start(self, _: Any) -> None:
        _announce()

    def on_end(self, _: Any) -> None:
        pass


@functools.cache
def _announce() -> None:
    logging.getLogger("kattn").warning("kattn is compiling its kernels for this processor; they are kept for next time")


class Kernel:
    """Calls `fn(counter, scratch, *arguments)` in each thread, which takes tasks from the counter until none is left.

    Arguments are numbers, addresses among them, or tuples of numbers; their types must not vary.
    """

    def __init__(self, fn: Callable[..., None]) -> None:
        self.dispatcher = numba.njit(nogil=True, **_OPTIONS)(fn)
        with contextlib.suppress(RuntimeError):  # no folder can be written to, so each process compiles
            self.dispatcher.enable_caching()
        self.compiled: Any = None

    def __call__(self, tasks: int, work: int, scratch_words: int, *arguments: Any) -> None:
        if self.compiled is None:
            with event.install_listener("numba:compile", _Announcer()):
                self.compiled = self.dispatcher.compile(tuple(map(numba.typeof, (0, 0, *arguments))))
        threads = max(min(torch.get_num_threads(), tasks, work // _WORTH_A_THREAD), 1)
        line = 16  # words to a cache line
        scratch = np.empty((threads, -(-scratch_words // line) * line + 2 * line), np.int32)
        scratch[0, 0], counter = 0, scratch.__array_interface__["data"][0]
        starts = [(counter + n * scratch.strides[0] + 127) & -64 for n in range(threads)]
        _in_parallel(lambda: self.compiled(counter, starts.pop(), *arguments), threads)


@functools.cache
def _openmp() -> Any:
    """torch's own pool spins for milliseconds after each operator, so other threads would find no free core."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start is not None:
        start.argtypes, start.restype = [_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    if start is not None and sys.platform == "linux":
        # GNU's pool does not survive a fork: in the child, any operator on several threads would wait for ever.
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    return start


def _in_parallel(run: Callable[[], None], threads: int) -> None:
    if threads == 1:
        run()
        return
    failures: list[BaseException] = []

    def guarded(*_: Any) -> None:
        try:
            run()
        except BaseException as failure:  # ctypes would print an interrupt, and carry on
            failures.append(failure)

    if (start := _openmp()) is not None:
        start(_Task(guarded), None, threads, 0)
    else:
        workers = [threading.Thread(target=guarded) for _ in range(threads)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    if failures:
        raise failures[0]
