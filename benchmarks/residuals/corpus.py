"""Python source, with its docstrings, from the standard library and from packages that the project installs."""

import hashlib
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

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
