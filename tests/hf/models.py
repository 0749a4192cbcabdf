"""Tiny models of each family, with weights large enough for attention to matter."""

import tokenizers
import torch
import transformers as hf

TEXT = {
    "vocab_size": 100, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "max_position_embeddings": 2048, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": 40,
    "patch_size": 4,
}
TOKENS = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ = TOKENS | {
    "d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 4, "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "decoder_start_token_id": 1,
}  # fmt: skip
MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}

FAMILIES = {
    "bert": ("BertForMaskedLM", TEXT),
    "roberta": ("RobertaForMaskedLM", TEXT),
    "distilbert": (
        "DistilBertForMaskedLM",
        TOKENS | {"dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 4, "max_position_embeddings": 2048},
    ),
    "modernbert": ("ModernBertForMaskedLM", TEXT | {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 2}),
    "gpt2": ("GPT2LMHeadModel", TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2048}),
    "gpt_neox": ("GPTNeoXForCausalLM", TEXT),
    "llama": ("LlamaForCausalLM", GROUPED),
    "qwen2": ("Qwen2ForCausalLM", GROUPED | MIXED | {"use_sliding_window": True}),
    "qwen3": ("Qwen3ForCausalLM", GROUPED),
    "mistral": ("MistralForCausalLM", GROUPED | {"sliding_window": None}),
    "gemma3": ("Gemma3ForCausalLM", GROUPED | MIXED),
    "mistral_window": ("MistralForCausalLM", GROUPED | {"sliding_window": 8}),
    "gemma2": (
        "Gemma2ForCausalLM",
        GROUPED
        | MIXED
        | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "attn_implementation": "eager"},
    ),
    "gpt_oss": ("GptOssForCausalLM", GROUPED | MIXED | {"num_local_experts": 2, "num_experts_per_tok": 1}),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ | {"max_position_embeddings": 2048}),
    "t5": (
        "T5ForConditionalGeneration",
        TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 1},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        SEQ2SEQ
        | {"num_mel_bins": 8, "max_source_positions": 100, "max_target_positions": 128, "begin_suppress_tokens": None},
    ),
    "vit": ("ViTForImageClassification", VISION),
    "dinov2": ("Dinov2Model", VISION),
    "clip": ("CLIPModel", {"text_config": TEXT, "vision_config": VISION}),
    "mpnet": ("MPNetModel", TEXT),
}
ENCODERS = ["bert", "roberta", "distilbert", "modernbert"]
DECODERS = ["gpt2", "gpt_neox", "llama", "qwen2", "qwen3", "mistral", "gemma3"]
UNAPPROXIMABLE = ["mistral_window", "gemma2", "gpt_oss"]
SEQ2SEQS = ["bart", "t5", "whisper"]
APPROXIMABLE = ENCODERS + DECODERS + SEQ2SEQS + ["vit", "dinov2", "clip"]


def build(family, **changes):
    name, options = FAMILIES[family]
    torch.manual_seed(0)
    model_class = getattr(hf, name)
    model = model_class(model_class.config_class(**options | changes))
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.15)
    return model.eval()


def inputs(family, side=None, length=100):
    """Two rows; with `side`, the second has 30 tokens of padding there."""
    generator = torch.Generator().manual_seed(1)
    mask = torch.ones(2, length, dtype=torch.long)
    if side:
        mask[1, slice(30) if side == "left" else slice(-30, None)] = 0
    text = {"input_ids": torch.randint(3, 100, (2, length), generator=generator) * mask, "attention_mask": mask}
    image = {"pixel_values": torch.randn(2, 3, 40, 40, generator=generator)}
    targets = {"decoder_input_ids": torch.randint(3, 100, (2, 100), generator=generator)}
    sound = {"input_features": torch.randn(2, 8, 200, generator=generator)}
    others = {
        "vit": image,
        "dinov2": image,
        "clip": text | image,
        "whisper": sound | targets,
        "bart": text | targets,
        "t5": text | targets,
    }
    return others.get(family, text)


def output(model, batch):
    """The model's main output, at real positions."""
    result = model(**batch)
    if "text_embeds" in result:
        return torch.cat(
            [
                result.text_model_output.last_hidden_state[batch["attention_mask"].bool()].flatten(),
                result.image_embeds.flatten(),
            ]
        )
    mask = batch.get("attention_mask")
    return result[0] if mask is None or mask.ndim != 2 or "decoder_input_ids" in batch else result[0][mask.bool()]


def tokenizer():
    """One token for each printable ASCII character."""
    vocabulary = {token: n for n, token in enumerate(["[PAD]", "[UNK]", "[MASK]", "\n", *map(chr, range(32, 127))])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="[UNK]"))
    backend.decoder = tokenizers.decoders.Fuse()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]", mask_token="[MASK]"
    )
