"""`kattn train` as a script, for `accelerate launch scripts/train.py CONFIG --output DIR`."""

import sys

from kattn.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
