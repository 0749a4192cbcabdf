"""Starting a run from a transformers model: converted, with a head for the task, and perhaps with LoRA."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from kattn.conversion.hf.loading import from_pretrained, is_converted
from kattn.conversion.plan import convert, find_layers, install, mechanism_of
from kattn.data.examples import Data
from kattn.measuring import samples
from kattn.measuring.copies import twin
from kattn.models.transformer import KattnConfig
from kattn.train.config import Config
from kattn.train.lora import add_adapters, require_peft
from kattn.train.starts import Start, class_names

_NEW_RATE = 10.0  # the learning rate of adapters, features and a new head, over that of pretrained weights


class Pretrained(Start):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.name = config.model.pretrained
        if config.model.lora:
            require_peft()
        if config.train.split_sequences:
            raise ValueError("train.split_sequences is for the small transformer, and not for model.pretrained")

    def load(self) -> Data:
        self.saved = samples.load_config(self.name)
        if (
            isinstance(self.saved, KattnConfig)
            or self.saved.is_encoder_decoder
            or samples.input_kind(self.saved) != "text"
        ):
            raise ValueError(f"model.pretrained takes a transformers encoder or decoder of text, and not {self.name}")
        tokenizer = samples.load_tokenizer(self.name)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        tokenizer.truncation_side = tokenizer.padding_side = "right"
        task: Any = self.config.task
        limit = samples.text_length(self.saved, None)
        length = getattr(task, "length", limit)
        # The default length stops at the model's own limit, if that is lower.
        length = min(length, limit) if length <= samples.DEFAULT_LENGTH else samples.text_length(self.saved, length)
        data = task.load_for(tokenizer, length)
        data.padding = tokenizer.pad_token_id
        return data

    def build(self, data: Data) -> Any:
        torch.manual_seed(self.config.train.seed)
        model, fresh = self._stock(data)
        if is_converted(self.saved):
            _convert_like(model, from_pretrained(self.name))
        if self.config.method is not None or not is_converted(self.saved):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*needs training after this conversion")
                convert(model, self.config.method)
        layers = find_layers(model)
        if data.head == "causal" and not all(layer.is_causal for layer in layers):
            raise ValueError(f"{self.name} sees later tokens, so it cannot learn to predict them; choose a decoder")
        self.new = {id(x) for name, x in model.named_parameters() if name in fresh}
        self.new |= {id(x) for layer in layers if (found := mechanism_of(layer)) for x in found.parameters()}
        if self.config.model.lora:
            body = next(name for name, module in model.named_modules() if module is model.base_model)
            wrapper = add_adapters(model, [body], self.config.model.lora)
            head = () if data.head == "causal" else set(model.parameters()) - set(model.base_model.parameters())
            for x in model.parameters():
                x.requires_grad_(x.requires_grad or id(x) in self.new or x in head)
            vars(model)["_lora"] = wrapper  # not a submodule, since it holds the model
        return model

    def _stock(self, data: Data) -> tuple[Any, set[str]]:
        """The model with exact attention, and the names of the weights that are not pretrained."""
        config = copy.deepcopy(self.saved)
        if is_converted(config):
            config._attn_implementation = None
            del config.kattn
        config.update(class_names(data) | {"problem_type": None})
        config.get_text_config().pad_token_id = data.padding
        causal = data.head == "causal"
        loader = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSequenceClassification
        model, report = loader.from_pretrained(
            self.name,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            ignore_mismatched_sizes=not causal,  # a head for another number of classes
            output_loading_info=True,
        )
        return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}

    def groups(self, model: Any) -> list[dict[str, Any]]:
        trained = [x for x in model.parameters() if x.requires_grad]
        if self.config.model.lora:
            return [{"params": trained, "rate": _NEW_RATE}]
        old, new = ([x for x in trained if (id(x) in self.new) is is_new] for is_new in (False, True))
        return [{"params": old}, {"params": new, "rate": _NEW_RATE}]

    def save(self, model: Any, folder: Path) -> None:
        if self.config.model.lora:
            model = twin(model._lora).merge_and_unload()
        model.save_pretrained(folder)


def _convert_like(model: Any, source: Any) -> None:
    """Layers are matched by order, as their paths change with the head."""
    pairs = list(zip(find_layers(model), find_layers(source), strict=True))
    install(model, [old.status()._replace(path=new.path) for new, old in pairs])
    for new, old in zip(find_layers(model), find_layers(source)):
        giver, taker = mechanism_of(old), mechanism_of(new)
        if giver is not None and taker is not None and (table := getattr(giver, giver.buffer)) is not None:
            taker.set_projections(table.detach())
