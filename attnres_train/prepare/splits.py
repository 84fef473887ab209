"""Keeps the splits of a data set apart, which a folder or a glob would join."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from attnres_parallel.runtime.errors import InputError

_DATA_ENDINGS = {".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".feather", ".ipc", ".txt", ".csv", ".raw"}
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def require_one_split(given: str, paths: Sequence[Path]) -> None:
    """`paths` are the files that one INPUT stands for."""
    paths = [path for path in paths if _DATA_ENDINGS & set(map(str.lower, path.suffixes))]
    if len(paths) < 2:
        return
    root = Path(os.path.commonpath(paths))
    saved = {folder: (folder.parent / "dataset_dict.json").exists() for folder in {path.parent for path in paths}}
    in_saved: dict[str, Path] = {}  # `datasets` saves each split in a folder, under any name
    by_name: dict[str, Path] = {}
    for path in paths:
        if saved[path.parent]:
            in_saved.setdefault(path.parent.name, path.parent)
        words = re.findall(r"[a-z]+", str(path.relative_to(root)).lower())
        if split := next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None):
            by_name.setdefault(split, path)
    for splits in (in_saved, by_name if "train" in by_name else {}):
        if len(splits) > 1:
            raise InputError(
                f"{given} holds several splits: {', '.join(f'{name} ({path})' for name, path in splits.items())}. "
                "Prepare each with an INPUT and an --out of its own, so that no held-out text is trained on. "
                "To make them one dataset, add --join-splits."
            )
