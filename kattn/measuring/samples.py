"""Loading a model by name, and turning a text, an image or a sound into its inputs."""

import contextlib
import inspect
import itertools
import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers

# In 5.17 the top-level name demands torchvision, which the class itself does without.
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from kattn.checks import require_integer
from kattn.conversion.hf.loading import from_pretrained, is_converted, known_class
from kattn.data.files import read_audio
from kattn.data.settings import MOST_LENGTH

DEFAULT_LENGTH = 8192
_MOST_SIDE = 2**13  # pixels
CHARACTERS_PER_TOKEN = 32  # more than any tokenizer averages, so that only the start of a huge file is read


def load_config(name: str) -> Any:
    if (name.startswith((".", "/", "~")) or name.count("/") > 1) and not Path(name).is_dir():
        raise FileNotFoundError(f"no such model folder: {name}")
    return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_model(name: str, *, device: str = "cpu", dtype: str = "float32", **options: Any) -> Any:
    """A stock or converted model, in the class it was saved in."""
    config = load_config(name)
    if is_converted(config):
        return from_pretrained(name, dtype=dtype).to(device)
    loader = known_class(config) or transformers.AutoModel
    return loader.from_pretrained(name, dtype=dtype, trust_remote_code=False, **options).to(device)


def load_tokenizer(name: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{name} has no tokenizer")
    return tokenizer


def saved_tokenizer(model: Any) -> Any:
    """The tokenizer beside a model's weights, or None."""
    with contextlib.suppress(OSError, ValueError):
        if getattr(model, "name_or_path", ""):
            return load_tokenizer(model.name_or_path)
    return None


def saved_pooling(model: Any) -> str:
    """ "cls" or "lasttoken" if sentence-transformers' files beside a model's weights say so, and otherwise "mean"."""
    with contextlib.suppress(OSError, ValueError):
        name = getattr(model, "name_or_path", "")
        if path := name and transformers.utils.cached_file(name, "1_Pooling/config.json"):
            config = json.loads(Path(path).read_bytes())
            for mode, flag in (("cls", "pooling_mode_cls_token"), ("lasttoken", "pooling_mode_lasttoken")):
                if config.get(flag) or config.get("pooling_mode") in (mode, [mode]):
                    return mode
    return "mean"


def input_kind(config: Any) -> str:
    """ "text", "image" or "audio"."""
    try:
        name = transformers.MODEL_MAPPING[type(config)].main_input_name
    except (KeyError, AttributeError):
        return "text"
    return {"pixel_values": "image", "input_features": "audio", "input_values": "audio"}.get(name, "text")


def text_length(config: Any, length: int | None) -> int:
    """`length`, or by default as many tokens as the model takes, up to DEFAULT_LENGTH."""
    if length is not None:
        require_integer("length", length, 2, MOST_LENGTH)
    config = config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    if limit and "roberta" in config.model_type:
        limit -= config.pad_token_id + 1  # its positions start after the padding index
    if length is not None and limit and length > limit:
        raise ValueError(f"a length of {length} is beyond the model's {limit} positions")
    return length or min(limit or 512, DEFAULT_LENGTH)


def text_windows(tokenizer: Any, text: str, length: int, count: int = 1) -> list[dict[str, Any]]:
    """`count` consecutive windows of `length` tokens, or equal shorter ones if the text runs out."""
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]
    step = min(length, len(offsets) // count)
    if step < 2:
        raise ValueError(f"the text is too short: it has {len(offsets)} tokens")
    edges = [0, *(offsets[n * step - 1][1] for n in range(1, count)), len(text)]
    options = {"truncation": True, "max_length": length, "return_tensors": "pt", "return_token_type_ids": False}
    return [dict(tokenizer(text[start:stop], **options)) for start, stop in itertools.pairwise(edges)]


def image_inputs(name: str, model: Any, image: Any, length: int | None) -> dict[str, Any]:
    """At the model's own size, or resized to a square of about `length` patches."""
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    if length is None:
        return dict(processor(image, return_tensors="pt"))
    patch = getattr(model.config, "patch_size", None)
    if not isinstance(patch, int):
        raise ValueError("this model has no patch size, so its length cannot be set")
    side = max(round(math.sqrt(length)), 1) * patch
    require_integer(f"the side in pixels of an image of {length:,} patches", side, 1, _MOST_SIDE)
    inputs = dict(processor(image.resize((side, side)), do_resize=False, do_center_crop=False, return_tensors="pt"))
    if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
        inputs["interpolate_pos_encoding"] = True
    return inputs


def audio_inputs(name: str, path: Path) -> dict[str, torch.Tensor]:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    rate = extractor.sampling_rate
    return dict(extractor(read_audio(path, rate), sampling_rate=rate, return_tensors="pt"))
