"""A name for the source that a result was measured on. It needs no git."""

import hashlib
from pathlib import Path

ROOT = Path(__file__).parents[2]
RESULTS = Path("benchmarks", "results")
_FOLDERS = ("attnres_train", "parallel", "configs", "benchmarks")


def source_hash(root: Path = ROOT) -> str:
    """Of the code and configs that jobs run. Docs, tests and results leave it alone."""
    paths = [path for folder in _FOLDERS for path in (root / folder).rglob("*") if path.suffix in (".py", ".yaml")]
    digest = hashlib.sha256()
    for path in sorted(path.relative_to(root) for path in paths):
        if not path.is_relative_to(RESULTS):
            digest.update(f"{path.as_posix()}\0".encode() + hashlib.sha256((root / path).read_bytes()).digest())
    return digest.hexdigest()[:12]
