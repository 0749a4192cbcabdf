"""`kattn predict`."""

import argparse
from pathlib import Path
from typing import Any

from kattn.cli.common import check_device
from kattn.data.files import existing


def add_parser(commands: Any) -> None:
    summary = "label a table's rows with a trained classifier"
    parser = commands.add_parser("predict", help=summary, description=summary.capitalize() + ".")
    parser.add_argument("folder", type=Path, metavar="RUN", help="what kattn train wrote, or a saved classifier")
    parser.add_argument("table", type=Path, metavar="FILE", help="a table in any format that training takes")
    parser.add_argument(
        "--output", type=Path, required=True, metavar="FILE", help="a new .csv, .tsv, .jsonl or .parquet file"
    )
    parser.add_argument("--column", help="of the texts or images (default: the one trained on, or the text column)")
    parser.add_argument("--pair", metavar="COLUMN", help="of the second texts (default: the one trained on)")
    parser.add_argument("--keep", action="append", default=[], metavar="COLUMN", help="to copy too, such as an id")
    parser.add_argument("--device", default="cpu", help="such as cuda (default: cpu)")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    table = existing(arguments.table)
    check_device(arguments.device)

    import transformers
    from tqdm.auto import tqdm

    from kattn.train.prediction import predict

    transformers.logging.disable_progress_bar()
    options = {name: getattr(arguments, name) for name in ("column", "pair", "keep", "device")}
    with tqdm(unit=" rows", disable=None, leave=False) as bar:
        notes = predict(arguments.folder, table, arguments.output, advance=bar.update, **options)
    print(*notes, sep="\n")
