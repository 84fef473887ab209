"""Writes a corpus of Python source as token files: python -m benchmarks.evidence.corpus FOLDER

The text is that of the standard library and of packages that the project installs, docstrings included.
"""

import argparse
import hashlib
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from attnres_train.commands.main import main as attnres

PACKAGES = ("matplotlib", "networkx", "numpy", "sympy", "torch")
HELD_OUT = 0.05  # of the files
_LARGEST_FILE = 200_000  # bytes; larger ones are mostly generated tables
_LEFT_OUT = {"site-packages", "test", "tests", "testing", "encodings"}


def write_corpus(train: Path, validation: Path) -> None:
    """Each file goes, once and whole, to the side that its content chooses."""
    distinct = {hashlib.sha256("".join(text.split()).encode()).digest(): text for text in _texts() if text.strip()}
    with train.open("w") as trained, validation.open("w") as held_out:
        for digest, text in sorted(distinct.items()):
            print(json.dumps({"text": text}), file=held_out if digest[0] < 256 * HELD_OUT else trained)


def _texts() -> Iterator[str]:
    roots = [Path(sysconfig.get_path("stdlib")), *(Path(sysconfig.get_path("purelib"), name) for name in PACKAGES)]
    for root in roots:
        for path in sorted(root.rglob("*.py")):
            if _LEFT_OUT.isdisjoint(path.relative_to(root).parts) and path.stat().st_size <= _LARGEST_FILE:
                yield path.read_text("utf-8", errors="replace")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.evidence.corpus", description=__doc__)
    parser.add_argument("folder", type=Path, help="gets the prefixes `train` and `validation`")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    texts = [folder / "train.jsonl", folder / "validation.jsonl"]
    write_corpus(*texts)
    raise SystemExit(max(attnres(["prepare", str(text), "--out", str(text.with_suffix(""))]) for text in texts))


if __name__ == "__main__":
    main()
