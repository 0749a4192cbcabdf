"""A tiny random model of any architecture that transformers registers, and inputs for it."""

import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, PATCH, MOST_WEIGHTS = 160, 4, 40_000_000
KEEP_WIDTHS = 0
RECIPES = (16, 128, 64, KEEP_WIDTHS)  # the size of a head, in the order to try: rotary sections may fix it
_HEADS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT", "MASKED_LM")
_SIZES = {
    64: "hidden_size d_model n_embd dim embed_dim hidden_dim embedding_size projection_dim out_hidden_size "
    "encoder_hidden_size decoder_hidden_size cross_attention_hidden_size word_embed_proj_dim emb_dim output_dim",
    32: "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim moe_intermediate_size ffn_hidden_size "
    "shared_expert_intermediate_size shared_intermediate_size dense_intermediate_size intermediate_size_mlp mlp_dim "
    "q_lora_rank kv_lora_rank o_lora_rank expert_ffn_hidden_size moe_shared_expert_intermediate_size dff "
    "mamba_chunk_size decoder_intermediate_size",
    16: "head_dim d_kv global_head_dim v_head_dim kv_channels attention_head_dim index_head_dim linear_key_head_dim "
    "linear_value_head_dim hidden_size_per_layer_input sliding_window local_attention mamba_d_state ssm_state_size "
    "swa_head_dim swa_v_head_dim qk_head_dim mamba_head_dim mamba_d_head",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim index_topk mamba_n_heads mamba_num_heads",
    4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads "
    "attention_heads decoder_num_attention_heads encoder_num_attention_heads zero_expert_num",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts o_groups num_frames",
    1: "n_shared_experts n_group topk_group first_k_dense_replace",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size tgt_vocab_size",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_SIZE_BY_ENDING = {"_hidden_size": 64, "_intermediate_size": 32}
_NEEDED = {
    "head_dim",
    "vocab_size",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
}  # but None by default
_DEPTHS = {
    "num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "encoder_layers", "decoder_layers",
    "num_decoder_layers", "decoder_num_hidden_layers", "encoder_num_hidden_layers",
}  # fmt: skip
_POSITIONS = {"max_position_embeddings", "n_positions", "max_target_positions"}


@functools.cache
def model_classes() -> dict[str, str]:
    """By model type, the name of a class that generates, or else of any."""
    found: dict[str, Any] = {}
    first = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in _HEADS] + ["MODEL_MAPPING_NAMES"]
    masked = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    for table in [*first, *(name for name in vars(modeling_auto) if name.endswith("_MAPPING_NAMES"))]:
        if table.startswith("MODEL_"):
            found = getattr(modeling_auto, table) | found
    found |= masked | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES  # not their decoders alone
    found |= (
        modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    return {kind: name if isinstance(name, str) else name[0] for kind, name in sorted(found.items())}


def outline(kind: str, length: int, recipe: int, **changes: Any) -> Any:
    """The model with no weights. Its images give about `length` tokens."""
    config_class = transformers.CONFIG_MAPPING[kind]
    config = config_class.from_dict(_shrunk(config_class().to_dict(), length, recipe) | changes)
    with torch.device("meta"):
        return getattr(transformers, model_classes()[kind])(config)


def build(outlined: Any) -> Any:
    """With weights that are large enough for attention to matter, and no gate shut."""
    if (weights := sum(x.numel() for x in outlined.parameters())) > MOST_WEIGHTS:
        raise MemoryError(f"{weights:,} weights")
    torch.manual_seed(0)
    model = type(outlined)(outlined.config).float().eval()
    with torch.no_grad():
        for x in model.parameters():
            if x.is_floating_point() and x.ndim > 1 and x.numel():
                x.normal_(std=max(x[0].numel(), 16) ** -0.5)
            elif x.is_floating_point() and (x.abs() < 1e-3).all():
                x.normal_(std=0.2)
    return model


def _shrunk(table: dict[str, Any], length: int, recipe: int) -> dict[str, Any]:
    depth = next((table[name] for name in sorted(_DEPTHS, reverse=True) if type(table.get(name)) is int), 0)
    kept = _kept_layers(table, depth)
    small = {}
    for name, value in table.items():
        size = _SIZE_OF.get(name) or next((n for end, n in _SIZE_BY_ENDING.items() if name.endswith(end)), None)
        is_left = recipe == KEEP_WIDTHS and (size == 64 or "head" in name or "rotary" in name)
        if name == "per_layer_config" and value:
            value = {kept.index(int(n)): _shrunk(x, length, recipe) for n, x in value.items() if int(n) in kept}
        elif isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            value = _shrunk(value, length, recipe)
        elif name in ("out_features", "out_indices") and depth:
            value = None
        elif name == "conv_dim" and isinstance(value, list | tuple):
            value = [8] * len(value)
        elif isinstance(value, list) and len(value) == depth > 4:
            value = [value[n] for n in kept]
        elif value is None and name in _NEEDED and not is_left:
            value = size
        elif type(value) is not int or value <= 0 or is_left:
            pass
        elif name in _DEPTHS:
            value = min(value, len(kept))
        elif size:
            value = size if size == 64 else min(value, size)
        elif name.endswith(("num_key_value_heads", "num_kv_heads")):
            value = 4 if value == table.get("num_attention_heads") else 2
        elif name.endswith(("token_id", "token_index")) and value >= VOCABULARY:
            value = 100 + value % 59  # no input holds these
        elif name in _POSITIONS:
            value = 1024
        small[name] = value

    side = math.ceil(length**0.5)
    fitted = {"image_embedding_size": side, "output_channels": 64, "num_pos_feats": 32, "global_attn_indexes": [1]}
    fitted |= {"attn_layer_indices": [1], "cross_attention_layers": [1], "attn_layer_period": 2, "attn_layer_offset": 1}
    fitted |= {"num_kv_shared_layers": 0}
    if recipe in (64, 128) and "num_attention_heads" in table:
        fitted |= {"hidden_size": 2 * recipe, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": recipe}
    if recipe != KEEP_WIDTHS and type(table.get("patch_size")) is int and type(table.get("image_size")) is int:
        fitted |= {"patch_size": PATCH, "image_size": PATCH * side}
    if "num_mel_bins" in table:
        fitted["max_source_positions"] = length
    return small | {name: value for name, value in fitted.items() if name in table}


def _kept_layers(table: dict[str, Any], depth: int) -> list[int]:
    """The first layer of each type, and at least two."""
    lists = [x for name, x in table.items() if isinstance(x, list) and len(x) == depth and "type" in name]
    return sorted({0, 1, *(x.index(kind) for x in lists for kind in x)} - ({1} if depth == 1 else set()))


def candidate_inputs(model: Any, length: int, side: str | None) -> Iterator[dict[str, torch.Tensor]]:
    """Inputs that the model may take, the fullest first. The second of two rows is a quarter padding, on `side`."""
    accepted, config = inspect.signature(model.forward).parameters, model.config
    torch.manual_seed(1)

    def padding(size: int) -> torch.Tensor:
        mask = torch.ones(2, size, dtype=torch.long)
        if side:
            mask[1, slice(size // 4) if side == "left" else slice(-size // 4, None)] = 0
        return mask

    text = {"input_ids": torch.randint(5, 100, (2, length)), "attention_mask": padding(length)}
    parts = [config, *(getattr(config, name, None) for name in ("vision_config", "encoder_config", "encoder"))]

    def setting(default: Any, *names: str) -> Any:
        return next((x for part in reversed(parts) for name in names if (x := getattr(part, name, None))), default)

    size = setting(64, "image_size", "crop_size")
    size = [size, size] if isinstance(size, int) else list(size)[-2:]
    channels, frames = setting(3, "num_channels"), setting(2, "num_frames")
    bins = setting(80, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", "input_dim")
    samples = length * math.prod(setting([320], "conv_stride"))
    shapes = [
        ("pixel_values", [channels, *size], None),
        ("pixel_values", [frames, channels, *size], None),
        ("pixel_values_videos", [frames, channels, *size], None),
        ("input_features", [bins, 2 * length], None),
        ("input_features", [2 * length, bins], 2 * length),
        ("input_values", [samples], samples),
        ("input_values", [1, samples], None),
        ("input_values", [setting(length, "max_length"), bins], None),
        ("past_values", [32 * length], 32 * length),
        ("inputs_embeds", [length, setting(64, "hidden_size")], length),
    ]
    targets = {"decoder_input_ids": torch.randint(5, 100, (2, length))} if "decoder_input_ids" in accepted else {}
    if "grid_thw" in accepted:  # two images as one row of patches
        grid = torch.tensor([[1, *[2 * math.ceil(length**0.5 / 2)] * 2], [1, 4, 4]])
        width = 3 * setting(1, "temporal_patch_size") * config.patch_size**2
        yield {next(iter(accepted)): torch.randn(int(grid.prod(1).sum()), width), "grid_thw": grid}
    if "input_ids" in accepted:
        image = {"pixel_values": torch.randn(2, channels, *size)} if "pixel_values" in accepted else {}
        if image and (pictured := _with_image(model, text, image) if model.can_generate() else text | image):
            yield pictured | targets
        yield text | targets
        if image:
            yield text | image | targets
    for name, shape, masked in shapes:
        if name in accepted:
            inputs = {name: torch.randn(2, *shape), "freq": torch.zeros(2, 1, dtype=torch.long)}
            if masked:
                mask = padding(masked)
                inputs |= {"attention_mask": mask, "input_features_mask": mask, "past_values_padding": 1 - mask}
            yield {name: x for name, x in inputs.items() if name in accepted} | targets


def _with_image(model: Any, text: dict[str, torch.Tensor], image: dict[str, torch.Tensor]) -> dict[str, Any] | None:
    """The text with an image's tokens at the start of each row, if the model says how many those are."""
    try:
        features = model.get_image_features(**image)
        features = getattr(features, "pooler_output", features)
        count, token = math.prod(features[0].shape[:-1]), model.config.image_token_id
        marks = torch.full((2, count), token)
    except Exception:
        return None
    ids, mask = torch.cat([marks, text["input_ids"]], 1), torch.cat([torch.ones_like(marks), text["attention_mask"]], 1)
    inputs = image | {"input_ids": ids, "attention_mask": mask}
    if "token_type_ids" in inspect.signature(model.forward).parameters:
        inputs["token_type_ids"] = (ids == token).long()
    return inputs if count < 50 else None
