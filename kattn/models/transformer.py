"""A small pre-norm transformer for long sequences, as a transformers model with four heads to choose from."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import CausalLMOutputWithPast, SequenceClassifierOutput, TokenClassifierOutput

from kattn.checks import require_choice
from kattn.methods.spelling import method_table, parse_method
from kattn.methods.state import CausalState
from kattn.models.cache import StateLayer, find_cache, held_state
from kattn.nn.attention import Attention
from kattn.nn.dropout import Dropout
from kattn.nn.mechanism import Redrawn
from kattn.nn.positions import token_positions, tokens_before
from kattn.ops.masks import masked_mean, running_count, true_mask
from kattn.ops.ranks import Group
from kattn.runtime import can_branch, group_rows

POSITIONS, POOLINGS = ("learned", "rope", "none"), ("mean", "ends")
FORMAT = 3  # earlier ones lack the options added since, whose defaults are what they meant
_SLAB = 2**20


class KattnConfig(PreTrainedConfig):
    """`method` is a method's spelling or table, or a list with one for each layer."""

    model_type = "kattn"

    vocab_size: int = 257
    hidden_size: int = 64
    intermediate_size: int = 128
    num_hidden_layers: int = 2
    num_attention_heads: int = 2
    max_position_embeddings: int = 4096
    positions: str = "learned"
    dropout: float = 0.1
    conv_kernel: int = 0
    conv_input: bool = False
    causal: bool = False  # for a classifier; a language model always is
    pooling: str = "mean"  # for a classifier of whole rows
    redraw_every: int = 0
    matching_init: bool = False
    query_bias: float = 0.0
    method: Any = "exact"
    pad_token_id: int = 0
    format: int = FORMAT


AutoConfig.register(KattnConfig.model_type, KattnConfig, exist_ok=True)


class Block(GradientCheckpointingLayer):
    def __init__(self, config: KattnConfig, method: Any, is_causal: bool) -> None:
        super().__init__()
        if refusal := parse_method(method).refusal(is_causal=is_causal):
            raise ValueError(refusal)
        width, self.is_causal = config.hidden_size, is_causal
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        options: dict[str, Any] = {
            name: getattr(config, name) for name in ("conv_kernel", "conv_input", "redraw_every")
        }
        self.attention = Attention(
            width, config.num_attention_heads, method, rope=config.positions == "rope", **options
        )
        if config.matching_init:  # tokens start out attending to their like, which skips recall's long plateau
            weight: Any = self.attention.in_proj_weight
            with torch.no_grad():
                weight[width : 2 * width] = weight[:width]
        if config.query_bias:  # each head starts out favouring a few tokens, and so can find one among thousands
            bias: Any = self.attention.in_proj_bias
            with torch.no_grad():
                bias[:width].normal_(0, config.query_bias)
        self.mlp = nn.Sequential(
            nn.Linear(width, config.intermediate_size), nn.GELU(), nn.Linear(config.intermediate_size, width)
        )
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, mask: Tensor | None, state: CausalState | None = None, group: Group = None) -> Tensor:
        options: dict[str, Any] = {"key_mask": mask, "is_causal": self.is_causal, "state": state, "group": group}
        x = x + self.dropout(self.attention(self.attention_norm(x), **options)[0])
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class KattnModel(PreTrainedModel):
    """The layers that the heads share. Subclasses add a head."""

    config_class = KattnConfig
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    _input_embed_layer = "embeddings"
    is_causal = False
    group: Group = None  # a process group whose ranks are each given a stretch of the same rows

    def __init__(self, config: KattnConfig) -> None:
        super().__init__(config)
        require_choice("positions", config.positions, POSITIONS)
        require_choice("pooling", config.pooling, POOLINGS)
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        learned = config.positions == "learned"
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, config.hidden_size) if learned else None
        self.dropout = Dropout(config.dropout)
        methods = config.method if isinstance(config.method, list) else [config.method] * config.num_hidden_layers
        self.layers = nn.ModuleList(Block(config, method, self.is_causal or config.causal) for method in methods)
        self.norm = nn.LayerNorm(config.hidden_size)
        self.head = self.make_head(config)
        self.post_init()

    def make_head(self, config: KattnConfig) -> nn.Module:
        raise NotImplementedError("choose one of the KattnFor... classes")

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):  # the other modules keep their own initialisation
            nn.init.normal_(module.weight, std=0.02)

    def encode(
        self, input_ids: Tensor, attention_mask: Tensor | None, states: list[CausalState] | None = None
    ) -> Tensor:
        mask, x = None if attention_mask is None else attention_mask.bool(), self.embeddings(input_ids)
        if self.position_embeddings is not None:
            before = tokens_before(x[:, None], mask, states[0] if states else None, self.group)
            positions = token_positions(input_ids.shape[1], mask, None, input_ids.device) + before
            length = (
                input_ids.shape[1] if isinstance(before, int) or not positions.numel() else int(positions.max()) + 1
            )
            if length > (limit := self.config.max_position_embeddings):
                raise ValueError(f"a length of {length} is beyond the model's {limit} positions")
            x = x + self.position_embeddings(positions)
        x = self.dropout(x)
        for layer, state in zip(self.layers, states or itertools.repeat(None)):
            x = layer(x, mask, state, self.group)
        return self.norm(x)

    def pool(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """The mean over real tokens, or the first and the last side by side."""
        # A CPU trains a few rows at a time, so that temporaries stay in its caches.
        rows = max(_SLAB // (input_ids.shape[1] * self.config.hidden_size), 1)
        # Sharded ranks must all call a layer equally often.
        if self.training and can_branch(input_ids) and rows < len(input_ids) and not torch.distributed.is_initialized():
            masks: Any = itertools.repeat(None) if attention_mask is None else attention_mask.split(rows)
            return torch.cat([self.pool(ids, mask) for ids, mask in zip(input_ids.split(rows), masks)])
        x = self.encode(input_ids, attention_mask)[:, None]
        chosen = [None if attention_mask is None else attention_mask.bool()]
        if self.config.pooling == "ends":
            real = true_mask(chosen[0], x)
            places, count = running_count(real, self.group)
            chosen = [real & (places == 1), real & (places == count)]
        return torch.cat([masked_mean(x, mask, self.group)[:, 0, 0] for mask in chosen], 1).to(x.dtype)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """Records the methods that the layers have now, which `kattn.convert` may have changed."""
        mechanisms: list[Any] = [layer.mechanism for layer in self.modules() if isinstance(layer, Attention)]
        self.config.method = [method_table(mechanism.method) for mechanism in mechanisms]
        self.config.format = FORMAT
        self.config.redraw_every = mechanisms[0].every if isinstance(mechanisms[0], Redrawn) else 0
        super().save_pretrained(*args, **kwargs)


def _classifier(config: KattnConfig, inputs: int) -> nn.Module:
    width, pooled = config.intermediate_size, config.hidden_size * (2 if config.pooling == "ends" else 1)
    return nn.Sequential(nn.Linear(inputs * pooled, width), nn.ReLU(), nn.Linear(width, config.num_labels))


def _loss(logits: Tensor, labels: Tensor | None) -> Tensor | None:
    return None if labels is None else F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


class KattnForSequenceClassification(KattnModel):
    def make_head(self, config: KattnConfig) -> nn.Module:
        return _classifier(config, 1)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        spans: Tensor | None = None,
    ) -> Any:
        """With `spans` [B, S, 2], their first and last positions, it classifies those in place of the rows."""
        if spans is None:
            pooled = self.pool(input_ids, attention_mask)
        elif self.config.pooling != "ends" or self.group is not None:
            raise ValueError('spans need pooling="ends", and rows that are not split between processes')
        else:
            pooled = group_rows(self.encode(input_ids, attention_mask), spans.flatten(1)).view(*spans.shape[:2], -1)
        logits = self.head(pooled)
        return SequenceClassifierOutput(loss=_loss(logits, labels), logits=logits)


class KattnForPairClassification(KattnModel):
    """Each text is encoded alone; the head sees both, their product and their difference."""

    def make_head(self, config: KattnConfig) -> nn.Module:
        return _classifier(config, 4)

    def forward(
        self,
        input_ids: Tensor,
        pair_ids: Tensor,
        attention_mask: Tensor | None = None,
        pair_mask: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Any:
        first, second = self.pool(input_ids, attention_mask), self.pool(pair_ids, pair_mask)
        logits = self.head(torch.cat([first, second, first * second, first - second], -1))
        return SequenceClassifierOutput(loss=_loss(logits, labels), logits=logits)


class KattnForTokenClassification(KattnModel):
    def make_head(self, config: KattnConfig) -> nn.Module:
        return nn.Linear(config.hidden_size, config.num_labels)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None) -> Any:
        logits = self.head(self.encode(input_ids, attention_mask))
        return TokenClassifierOutput(loss=_loss(logits, labels), logits=logits)


class KattnForCausalLM(KattnModel, GenerationMixin):
    """It generates from a `CausalState` for each layer, which under Performer has a fixed size."""

    is_causal = True

    def make_head(self, config: KattnConfig) -> nn.Module:
        return nn.Linear(config.hidden_size, config.vocab_size)

    def get_output_embeddings(self) -> nn.Module:
        return self.head

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        return_dict: bool = True,
        state_cache: Any = None,
    ) -> Any:
        """`state_cache` is the cache that `generate` keeps the layers' states in."""
        states = None if state_cache is None else [layer.state for layer in state_cache.layers]
        logits = self.head(self.encode(input_ids, attention_mask, states))
        for layer in () if state_cache is None else state_cache.layers:
            layer.length = layer.state.length
        loss = None if labels is None else _loss(logits[:, :-1], labels[:, 1:])
        out = CausalLMOutputWithPast(loss, logits, state_cache)
        return out if return_dict else out.to_tuple()

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any
    ) -> dict[str, Any]:
        cache = find_cache(options.values())
        methods = [layer.mechanism.method for layer in self.modules() if isinstance(layer, Attention)]
        if cache is None or not all(method.keeps_state or method.keeps_keys for method in methods):
            return {"input_ids": input_ids, "attention_mask": attention_mask}
        if held_state(cache, 0) is None:
            cache.layers = [StateLayer(CausalState(), 0) for _ in methods]
        seen = cache.get_seq_length()
        new = input_ids.shape[1] - seen if attention_mask is None else attention_mask.shape[1] - seen
        mask = None if attention_mask is None else attention_mask[:, seen:]
        return {"input_ids": input_ids[:, -new:], "attention_mask": mask, "state_cache": cache}


HEADS: dict[str, type[KattnModel]] = {
    "sequence": KattnForSequenceClassification,
    "pair": KattnForPairClassification,
    "token": KattnForTokenClassification,
    "causal": KattnForCausalLM,
}
