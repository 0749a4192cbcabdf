"""Token ids for bytes, pixels and words, and tokenizers that give the same ids for a saved model."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerFast

BYTE_VOCABULARY = 257  # padding, then each byte
_PAD, _UNKNOWN = "<pad>", "<unk>"
_PIECE = 2**18  # characters; a tokenizer's memory is a hundred times its text's


def byte_ids(data: Any) -> Any:
    return np.frombuffer(data, np.uint8).astype(np.int16) + 1


def grey_levels(image: Any) -> bytes:
    """Row by row."""
    return image.convert("L").tobytes()


def pixel_ids(image: Any) -> Any:
    return byte_ids(grey_levels(image))


def plain_ids(tokenizer: Any, text: str) -> Iterator[Any]:
    """Arrays for a text of any length, without special tokens."""
    for start in range(0, len(text), _PIECE):
        yield np.array(tokenizer.encode(text[start : start + _PIECE], add_special_tokens=False, verbose=False), int)


def row_ids(tokenizer: Any, text: str, length: int) -> tuple[Any, bool]:
    """A row of at most `length` ids with its special tokens, and whether the text lost its end to that."""
    ids = tokenizer.encode(text, truncation=True, max_length=length + 1)
    if is_cut := len(ids) > length:
        ids = tokenizer.encode(text, truncation=True, max_length=length)
    return np.array(ids, np.int32), is_cut


def byte_tokenizer() -> Any:
    # The byte-level pre-tokenizer spells a printable byte as itself, and the others as the characters after 255.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(character for character in alphabet if ord(character) > 255)
    spellings = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate([_PAD, *spellings])}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return _wrap(backend)


def word_tokenizer(texts: Iterable[str], size: int) -> Any:
    """The commonest `size` words of `texts`, in lower case."""
    splitter = tokenizers.pre_tokenizers.Whitespace()
    counts = Counter(word for text in texts for word, _ in splitter.pre_tokenize_str(text.lower()))
    backend = _word_backend([_PAD, _UNKNOWN, *(word for word, _ in counts.most_common(size))], splitter)
    backend.normalizer = tokenizers.normalizers.Lowercase()
    return _wrap(backend)


def symbol_tokenizer(symbols: list[str]) -> Any:
    """For `symbols` parted by spaces; the first has id 1."""
    return _wrap(_word_backend([_PAD, *symbols], tokenizers.pre_tokenizers.WhitespaceSplit()))


def _word_backend(words: list[str], splitter: Any) -> Any:
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, _UNKNOWN))
    backend.pre_tokenizer = splitter
    return backend


def _wrap(backend: Any) -> Any:
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=_PAD, split_special_tokens=True, model_input_names=names
    )
