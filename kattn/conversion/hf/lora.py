"""Saving a conversion with a peft adapter, which leaves out the model's config and all but its own tensors."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from kattn.conversion.hf import record

CONFIG, TENSORS = "adapter_config.json", "kattn.safetensors"


def prepare(model: Any, *_: Any) -> None:
    """A hook on `state_dict`, which peft and transformers both call before they save an adapter's config."""
    for config in vars(model).get("peft_config", {}).values():
        tensors = (*model.named_buffers(), *model.named_parameters())
        held = {name: x.detach() for name, x in tensors if ".kattn.projections" in name}
        config.save_pretrained = _Save(config, model.config.kattn, held)


def forget(model: nn.Module) -> None:
    for config in vars(model).get("peft_config", {}).values():
        vars(config).pop("save_pretrained", None)
        if record.of_adapter(config):
            config.auto_mapping = {name: x for name, x in config.auto_mapping.items() if name != "kattn"} or None


def unmarked(saved: dict[str, Any]) -> dict[str, Any]:
    """The contents of a saved config, as peft can read them."""
    if saved.get("peft_type") not in record.MARKERS:
        return saved
    return saved | {"peft_type": saved["auto_mapping"]["kattn"]["peft_type"]}


class _Save:
    """An adapter config's `save_pretrained`. The record goes in `auto_mapping`, the one field that peft keeps as is."""

    def __init__(self, config: Any, conversion: record.Record, tensors: dict[str, Tensor]) -> None:
        self.config, self.conversion, self.tensors = config, conversion, tensors

    def __call__(self, save_directory: Any, **options: Any) -> None:
        type(self.config).save_pretrained(self.config, save_directory, **options)
        folder = Path(save_directory)
        saved = json.loads((folder / CONFIG).read_text(encoding="utf-8"))
        if saved["auto_mapping"] is None and saved["task_type"] is None:  # peft would look for the model's class here
            saved["auto_mapping"] = {"base_model_class": "AutoModel", "parent_library": "transformers"}
        conversion = self.conversion | {"peft_type": saved["peft_type"]}
        saved["auto_mapping"] = (saved["auto_mapping"] or {}) | {"kattn": conversion}
        if record.needs_training(conversion):
            saved["peft_type"] = record.MARKER
            save_file({name: x.cpu().contiguous() for name, x in self.tensors.items()}, folder / TENSORS)
        (folder / CONFIG).write_text(json.dumps(saved, indent=2), encoding="utf-8")
