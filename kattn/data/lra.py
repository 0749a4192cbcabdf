"""The two Long Range Arena tasks that only its own release holds."""

from dataclasses import dataclass
from pathlib import Path

from kattn.data.examples import SPLITS, Data, Examples, Task, carve, trivial_accuracy, truncate
from kattn.data.files import read_image, read_lines
from kattn.data.settings import MOST_LENGTH, number
from kattn.data.tokens import BYTE_VOCABULARY, byte_ids, byte_tokenizer, pixel_ids


@dataclass(frozen=True)
class Retrieval(Task):
    """`folder` holds new_aan_pairs.{train,eval,test}.tsv: a label, two ids and two texts, with no header."""

    folder: str
    length: int = number(4096, 1, MOST_LENGTH)

    name = "retrieval"

    def load(self) -> Data:
        paths = (Path(self.folder, f"new_aan_pairs.{part}.tsv") for part in ("train", "eval", "test"))
        splits = {name: self._read(path) for name, path in zip(SPLITS, paths)}
        notes = truncate(splits, self.length)
        return Data(
            "pair", BYTE_VOCABULARY, self.length, ["0", "1"], splits, trivial_accuracy(splits), byte_tokenizer(), notes
        )

    def _read(self, path: Path) -> Examples:
        examples = Examples([], [], [])
        for n, line in enumerate(read_lines(path), 1):
            if not line.strip():
                continue
            cells = line.rstrip("\n").split("\t")  # a quote is text, as in the benchmark's own loader
            if len(cells) != 5 or cells[0] not in ("0", "1", "0.0", "1.0"):
                raise ValueError(f"{path}, line {n} is not a label of 0 or 1, two ids and two texts")
            # The files take gigabytes, so keep only enough to tell that a text was too long.
            first, second = (byte_ids(text.encode()[: self.length + 1]) for text in cells[3:])
            examples.rows.append(first)
            examples.pairs.append(second)
            examples.targets.append(int(float(cells[0])))
        if not examples:
            raise ValueError(f"{path} has no rows")
        return examples


@dataclass(frozen=True)
class Pathfinder(Task):
    """`folder`, such as pathfinder32/curv_contour_length_14, holds imgs/ and metadata/."""

    folder: str

    name = "pathfinder"

    def load(self) -> Data:
        examples, skipped = Examples([], []), 0
        for index in sorted(Path(self.folder, "metadata").glob("*.npy")):  # text, despite the suffix
            for n, cells in enumerate(filter(None, map(str.split, index.read_text().splitlines())), 1):
                if len(cells) < 4 or cells[3] not in ("0", "1"):
                    raise ValueError(f"{index}, row {n} is not a folder, a file, a number and a label of 0 or 1")
                image = Path(self.folder, *cells[:2])
                if image.stat().st_size == 0:  # the release has one
                    skipped += 1
                    continue
                examples.rows.append(pixel_ids(read_image(image)))
                examples.targets.append(int(cells[3]))
        if not examples:
            raise FileNotFoundError(f"no images are listed in {Path(self.folder, 'metadata')}")
        splits, notes = carve({"train": examples}), [f"{skipped} empty image files are left out"] * bool(skipped)
        return Data(
            "sequence",
            BYTE_VOCABULARY,
            max(map(len, examples.rows)),
            ["0", "1"],
            splits,
            trivial_accuracy(splits),
            notes=notes,
        )
