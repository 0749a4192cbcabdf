"""An Accelerator with a run's own settings, whatever the environment and earlier runs say."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DistributedType, parse_flag_from_env, patch_environment

_FIXED = {
    "fsdp_use_orig_params": "true",  # or FSDP1 trains flat copies that the optimizer has never seen
    "fsdp_state_dict_type": "FULL_STATE_DICT",  # a sharded checkpoint's index is a pickle, which could run code
    "accelerate_gradient_accumulation_steps": "1",  # the loop accumulates, and Accelerate would divide its loss again
}
_ON_CPUS = {  # FSDP1 needs a GPU, as does loading on one rank only
    "fsdp_version": "2",
    "fsdp_reshard_after_forward": "true",
    "fsdp_sync_module_states": "false",
    "fsdp_cpu_ram_efficient_loading": "false",
}

# Were DDP a group's last owner, it would join gloo's threads holding the GIL, which they need to free their tensors.
_ENDED: list[Any] = []


@contextlib.contextmanager
def own_accelerator(precision: str, *, cpu: bool = False, place: bool = True) -> Iterator[Accelerator]:
    """Accelerate keeps its first settings for the whole process, so they are set aside and put back afterwards."""
    states: list[Any] = [kind._shared_state for kind in (AcceleratorState, GradientState, PartialState)]
    before = [dict(state) for state in states]
    had_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    for state in states:
        state.clear()
    # Unless told that they are on CPUs, launched processes each train alone.
    cpu = cpu or not torch.accelerator.is_available()
    shards_cpus = cpu and parse_flag_from_env("ACCELERATE_USE_FSDP")
    try:
        with patch_environment(**_FIXED, **_ON_CPUS if cpu else {}):
            mixed = "no" if precision == "fp32" else precision
            accelerator = Accelerator(mixed_precision=mixed, cpu=cpu, device_placement=place)
            if shards_cpus and accelerator.num_processes > 1:
                _shard_on_cpus(accelerator)
        try:
            if precision == "fp16" and accelerator.device.type == "cpu":  # it would run in fp32
                raise ValueError("train.precision = 'fp16' needs a GPU; on a CPU, choose bf16 or fp32")
            yield accelerator
        finally:
            if not had_group:
                if accelerator.num_processes > 1:
                    _ENDED.append(torch.distributed.group.WORLD)
                accelerator.end_training()
    finally:
        for state, saved in zip(states, before):
            state.clear()
            state.update(saved)


def _shard_on_cpus(accelerator: Accelerator) -> None:
    """Accelerate would silently run DDP there."""
    plugin = FullyShardedDataParallelPlugin()
    if accelerator.mixed_precision != "no":
        plugin.set_mixed_precision(accelerator.mixed_precision)
    accelerator.state.fsdp_plugin = plugin
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
