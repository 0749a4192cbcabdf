"""Using a trained model: labels for a table's rows, and text after a prompt."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kattn.checks import require_integer
from kattn.data.classification import image_cell
from kattn.data.examples import Examples
from kattn.data.rows import Row, plain_name
from kattn.data.tables import read_table
from kattn.data.tokens import pixel_ids, row_ids
from kattn.data.writing import table_writer
from kattn.measuring import samples
from kattn.train.batches import collate
from kattn.train.folder import Folder

_POOL = 256  # rows that are read, and sorted by length, together
_BATCH_TOKENS = 2**13
_NEW_TOKENS = 200


def _open(run: Path) -> tuple[str, dict[str, Any]]:
    """The model's folder, and the run's `[task]`. `run` is a run's folder, or any saved model's."""
    if not run.is_dir():
        raise FileNotFoundError(f"no such folder: {run}")
    model = run if (run / "config.json").is_file() else run / "model"
    if not (model / "config.json").is_file():
        unfinished = (run / "run.json").is_file()
        raise ValueError(f"{run} holds no model" + "; finish its run with --resume" * unfinished)
    is_runs = model.resolve().name == "model" and (model.resolve().parent / "run.json").is_file()
    return str(model.resolve()), Folder(model.resolve().parent).read("run.json").get("task", {}) if is_runs else {}


def predict(
    run: Path,
    source: Path,
    output: Path,
    *,
    column: str | None = None,
    pair: str | None = None,
    keep: Sequence[str] = (),
    device: str = "cpu",
    advance: Callable[[int], Any] = lambda _: None,
) -> list[str]:
    """Write a row for each of `source`: its number, texts, `keep`, label and probabilities. Returns notes."""
    name, task = _open(run)
    config = samples.load_config(name)
    kind = (config.architectures or [""])[0]
    if not kind.endswith(("ForSequenceClassification", "ForPairClassification")):
        raise ValueError(f"{run} holds a {kind}, which does not classify rows; a language model is for kattn generate")
    if config.num_labels < 2 or getattr(config, "problem_type", None) in ("regression", "multi_label_classification"):
        raise ValueError(f"{run} gives scores or several labels a row, and kattn predict chooses one class")
    is_pair, trained_on = kind.endswith("ForPairClassification"), task.get("input", "text")
    if is_pair != bool(pair := pair or task.get("pair")):
        raise ValueError("name the second text's column with --pair" if is_pair else f"{run} takes no pairs of texts")
    rows = read_table(source, [column or trained_on, *filter(None, [pair])])
    if (first := next(rows, None)) is None:
        raise ValueError(f"{source} has no rows")
    has_it = plain_name(trained_on) in map(plain_name, first.names)
    columns = [column or (trained_on if has_it else first.text_column()), *filter(None, [pair])]
    for wanted in (*columns, *keep):
        first.cell(wanted)

    with table_writer(output) as write:
        classifier = _Classifier(name, device)
        copied = list(dict.fromkeys([*(columns if classifier.tokenizer else ()), *keep]))
        scores = [f"probability_{label}" for label in classifier.labels]
        header = ["row", *_renamed(copied, ["row", "label", *scores]), "label", *scores]
        count, rows = 0, itertools.chain([first], rows)
        while pool := list(itertools.islice(rows, _POOL)):
            found = classifier.probabilities(pool, columns)
            lines = [
                [
                    count + n,
                    *(_as_text(row.cell(x)) for x in copied),
                    classifier.labels[p.argmax()],
                    *p.round(6).tolist(),
                ]
                for n, (row, p) in enumerate(zip(pool, found), 1)
            ]
            write(header, lines)
            count += len(pool)
            advance(len(pool))
    cut = f"{classifier.cut:,} rows are longer than {classifier.length:,} tokens, and were judged by their start"
    return [cut] * bool(classifier.cut) + [f"wrote {count:,} rows to {output}"]


def _renamed(names: list[str], taken: list[str]) -> Iterator[str]:
    used = set(map(plain_name, taken))
    for name in names:
        while plain_name(name) in used:
            name = f"input_{name}"
        used.add(plain_name(name))
        yield name


def _as_text(cell: Any) -> str:
    return "" if cell is None else str(cell)


class _Classifier:
    def __init__(self, name: str, device: str) -> None:
        self.model = samples.load_model(name, device=device).eval()
        config, self.cut = self.model.config, 0
        self.labels = [config.id2label[n] for n in range(config.num_labels)]
        takes_pixels = config.model_type == "kattn" and not Path(name, "tokenizer_config.json").is_file()
        self.tokenizer = None if takes_pixels else samples.load_tokenizer(name)
        limits = getattr(config, "max_position_embeddings", None), getattr(self.tokenizer, "model_max_length", None)
        self.length = min(filter(None, [*limits, samples.MOST_LENGTH]))

    def _ids(self, row: Row, column: str) -> tuple[Any, bool]:
        if self.tokenizer is None:
            ids = pixel_ids(image_cell(row, column))
            return ids[: self.length], len(ids) > self.length
        text = row.text(column)
        try:
            return row_ids(self.tokenizer, text, self.length)
        except Exception as error:  # the tokenizers package has no narrower class
            raise ValueError(f"{row.where} holds a symbol that the model does not know ({error})") from None

    @torch.no_grad()
    def probabilities(self, rows: list[Row], columns: list[str]) -> Any:
        encoded = [[self._ids(row, column) for row in rows] for column in columns]
        self.cut += sum(any(is_cut for _, is_cut in cells) for cells in zip(*encoded))
        texts, *pairs = ([ids for ids, _ in cells] for cells in encoded)
        examples, found = Examples(texts, [0] * len(rows), *pairs), np.empty((len(rows), len(self.labels)))
        sizes = np.max([[len(ids) for ids in cells] for cells in (texts, *pairs)], 0)
        order, padding = np.argsort(-sizes, kind="stable"), self.model.config.get_text_config().pad_token_id
        while len(order):
            # A decoder with no padding token cannot find the ends of several rows.
            size = 1 if padding is None else max(_BATCH_TOKENS // max(sizes[order[0]], 1), 1)
            batch, order = order[:size], order[size:]
            inputs, _ = collate(examples[batch], self.model.device, self.length, padding or 0)
            found[batch] = self.model(**inputs).logits.float().softmax(-1).cpu().numpy()
        return found


def generate(
    run: Path, prompt: str, *, tokens: int | None = None, temperature: float = 0.8, seed: int = 0, device: str = "cpu"
) -> str:
    """The prompt, and a sample of what follows it. A temperature of 0 takes the likeliest token."""
    if not (temperature == 0 or 1e-3 <= temperature <= 100):
        raise ValueError(f"the temperature must be 0, or from 0.001 to 100, not {temperature}")
    require_integer("the seed", seed, 0)
    if prompt.encode(errors="ignore").decode() != prompt:
        raise ValueError("the prompt is not UTF-8 text")
    name, _ = _open(run)
    model = samples.load_model(name, device=device).eval()
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ValueError(f"{run} holds a {type(model).__name__}, which is no language model; see kattn predict")
    tokenizer = samples.load_tokenizer(name)
    if not (ids := tokenizer.encode(prompt, verbose=False)):
        raise ValueError("the prompt is empty")
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", samples.MOST_LENGTH)
    tokens = tokens or max(min(_NEW_TOKENS, limit - len(ids)), 1)
    if len(ids) + tokens > limit:
        raise ValueError(
            f"{len(ids):,} tokens of prompt and {tokens:,} more are beyond the model's {limit:,} positions"
        )
    options: dict[str, Any] = {"do_sample": temperature > 0} | ({"temperature": temperature} if temperature else {})
    if tokenizer.pad_token_id not in (None, tokenizer.eos_token_id):
        options["suppress_tokens"] = [tokenizer.pad_token_id]
    start = torch.tensor([ids], device=model.device)
    torch.manual_seed(seed)
    out = model.generate(start, attention_mask=torch.ones_like(start), max_new_tokens=tokens, **options)
    return tokenizer.decode(out[0], skip_special_tokens=True)
