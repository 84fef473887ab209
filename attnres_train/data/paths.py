"""From an entry of `data.paths` to files. Quick, so that it can run before the slow imports."""

import glob
from collections.abc import Iterator
from pathlib import Path

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.data.config import DataConfig
from attnres_train.files.remote import Remote, is_url


def find_prefixes(key: str, entry: str) -> list[str]:
    try:
        return _find_prefixes(key, entry)
    except OSError as error:
        raise InputError(f"{key} names {entry}, which cannot be read: {error.strerror}. Check your access.") from None


def _find_prefixes(key: str, entry: str) -> list[str]:
    prefixes = [entry]
    if glob.has_magic(entry) and not is_file(f"{entry}.idx"):
        prefixes = sorted({path[:-4] for ending in (".bin", ".idx") for path in _matches(entry + ending)}) or prefixes
    for prefix in prefixes:
        advice = f"Correct the prefix, or make the files with: attnres prepare INPUT --out {prefix}"
        if prefix.endswith((".bin", ".idx")):
            advice = f"Leave out the ending: {prefix[:-4]}"
        for path in (f"{prefix}.bin", f"{prefix}.idx"):
            require(is_file(path), f"{key} names {entry}, but {path} does not exist. {advice}")
    return prefixes


def is_file(name: str) -> bool:
    return Remote(name).exists() if is_url(name) else Path(name).is_file()


def _matches(pattern: str) -> list[str]:
    return Remote(pattern).matches() if is_url(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH207


def entries_by_key(data: DataConfig) -> Iterator[tuple[str, str]]:
    """Each training and validation entry, with the key that holds it."""
    yield from (("data.sources" if data.sources else "data.paths", entry) for _, entry in data.training)
    yield from (("data.val_sets" if data.val_sets else "data.val_paths", entry) for _, entry in data.validation)
