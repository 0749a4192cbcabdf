"""The files that travel with a model's weights: tokenizers, pooling modules, licences and the like."""

import fnmatch
import os
import shutil
import warnings
from pathlib import Path

# The model's own weights in any format, which would bring the stock attention back; and other programs' state.
_LEFT_BEHIND = [
    "config.json",
    "model.safetensors*",
    "model.*.safetensors*",
    "model-*.safetensors",
    "pytorch_model*",
    "tf_model*",
    "flax_model*",
    "rust_model*",
    "consolidated*",
    "*.onnx*",
    "*.gguf",
    "*.tflite",
    "*.nemo",
    "open_clip_*model*",
    *(f"{folder}/*" for folder in ("onnx", "openvino", "coreml", "original", "checkpoint-*", ".*")),
]


def find_companions(name: str, output: Path) -> dict[str, Path]:
    """Those of a folder or of a model on the hub, by their paths within it. `output` may lie inside the folder."""
    source = Path(name) if Path(name).is_dir() else _snapshot(name)
    found, seen = {}, {output.resolve(), source.resolve()}
    for parent, folders, files in os.walk(source, followlinks=True):
        fresh = {Path(parent, folder).resolve(): folder for folder in folders}
        folders[:] = [folder for real, folder in fresh.items() if real not in seen]
        seen.update(fresh)
        for path in (Path(parent, file) for file in files):
            within = path.relative_to(source).as_posix()
            if path.is_file() and not any(fnmatch.fnmatchcase(within, pattern) for pattern in _LEFT_BEHIND):
                found[within] = path
    return found


def _snapshot(name: str) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return Path(snapshot_download(name, ignore_patterns=_LEFT_BEHIND))
    except LocalEntryNotFoundError:
        cached = Path(hf_hub_download(name, "config.json", local_files_only=True)).parent
        warnings.warn(f"the hub is out of reach, so only the cached files of {name} are copied", stacklevel=1)
        return cached


def copy_companions(companions: dict[str, Path], folder: Path) -> None:
    """Whatever `folder` already holds stays."""
    for within, path in companions.items():
        if not (target := folder / within).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
