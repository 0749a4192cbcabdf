"""An Accelerator with a run's own settings, whatever the environment and earlier runs say."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import patch_environment


@contextlib.contextmanager
def own_accelerator(precision: str, *, cpu: bool = False, place: bool = True) -> Iterator[Accelerator]:
    """Accelerate keeps its first settings for the whole process, so they are set aside and put back afterwards."""
    states: list[Any] = [kind._shared_state for kind in (AcceleratorState, GradientState, PartialState)]
    before = [dict(state) for state in states]
    had_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    for state in states:
        state.clear()
    try:
        # Without the original parameters, FSDP1 trains flat copies that the optimizer has never seen.
        # The loop accumulates for itself, and Accelerate would divide its loss again.
        with patch_environment(fsdp_use_orig_params="true", accelerate_gradient_accumulation_steps="1"):
            accelerator = Accelerator(
                mixed_precision="no" if precision == "fp32" else precision,
                # Unless told that they are on CPUs, launched processes each train alone.
                cpu=cpu or not torch.accelerator.is_available(),
                device_placement=place,
            )
        try:
            if precision == "fp16" and accelerator.device.type == "cpu":  # it would run in fp32
                raise ValueError("train.precision = 'fp16' needs a GPU; on a CPU, choose bf16 or fp32")
            yield accelerator
        finally:
            if not had_group:
                accelerator.end_training()
    finally:
        for state, saved in zip(states, before):
            state.clear()
            state.update(saved)
