"""LoRA adapters (Hu et al. 2021), by peft."""

import importlib.util
from typing import Any

from torch import nn

MOST_RANK = 2**10


def require_peft() -> None:
    if importlib.util.find_spec("peft") is None:
        raise ValueError('LoRA needs peft: pip install "kattn[lora]"')


def add_adapters(model: Any, paths: list[str], rank: int) -> Any:
    """Adapt the linear maps inside the modules at `paths`, in place, and freeze all else. Returns peft's wrapper."""
    import peft

    inside = tuple(f"{path}." for path in paths)
    targets = {
        name: module
        for name, module in model.named_modules()
        if name.startswith(inside) and (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
    }
    transposed = not any(isinstance(module, nn.Linear) for module in targets.values())
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(targets), fan_in_fan_out=transposed)
    return peft.get_peft_model(model, config)
