"""Keeps the splits of a data set apart, which a folder, a glob or one table would join."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from attnres_parallel.runtime.errors import InputError

SPLIT_KEY = "split"
_DATA_ENDINGS = {".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".feather", ".ipc", ".txt", ".csv", ".raw"}
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev", "eval", "holdout", "heldout"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def require_one_split(given: str, paths: Sequence[Path]) -> None:
    """`paths` are the files that `given` stands for."""
    paths = [path for path in paths if _DATA_ENDINGS & set(map(str.lower, path.suffixes))]
    if len(paths) < 2:
        return
    absolute = list(map(os.path.abspath, paths))
    root = os.path.commonpath(absolute)
    saved = {folder: (folder.parent / "dataset_dict.json").exists() for folder in {path.parent for path in paths}}
    in_saved: dict[str, Path] = {}  # `datasets` saves each split in a folder, under any name
    by_name: dict[str, Path] = {}
    for path, whole in zip(paths, absolute, strict=True):
        if saved[path.parent]:
            in_saved.setdefault(path.parent.name, path.parent)
        if split := _split_in(whole.removeprefix(root)):
            by_name.setdefault(split, path)
    for splits in (in_saved, by_name if "train" in by_name else {}):
        _require_one(given, splits)


class SplitLabels:
    """Watches the field with which some data sets give each record its split."""

    def __init__(self) -> None:
        self._places: dict[str, str] = {}

    def check(self, place: str, record: Mapping[str, object]) -> None:
        if isinstance(label := record.get(SPLIT_KEY), str) and (split := _split_in(label)):
            self._places.setdefault(split, place)
            if "train" in self._places:
                _require_one(f"the field {SPLIT_KEY!r}", self._places)


def _split_in(name: str) -> str | None:
    words = re.findall(r"[a-z]+", name.lower())
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)


def _require_one(holder: str, places: Mapping[str, object]) -> None:
    if len(places) > 1:
        raise InputError(
            f"{holder} holds several splits: {', '.join(f'{name} ({place})' for name, place in places.items())}. "
            "Prepare each by itself, with an --out of its own, so that no held-out text is trained on. "
            "To make them one dataset, add --join-splits."
        )
