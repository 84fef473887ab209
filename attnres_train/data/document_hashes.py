"""Finds validation documents in training data, by hashes of their tokens.

`prepare` stores the sorted hashes of a large dataset in PREFIX.hashes. Those of any other are computed when needed.
"""

import hashlib
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnres_train.data.index import open_file

if TYPE_CHECKING:
    from attnres_train.data.token_file import TokenFile

HASH = np.dtype("<u8")
STORED_FROM_TOKENS = 2**20  # a smaller dataset is hashed in a moment
_MOST_COMPUTED_TOKENS = 2**28  # of training data without stored hashes, and as many of validation data
_PROBES = 64  # the validation documents that are looked up in a large file


class Overlap(NamedTuple):
    """What one validation set shares with the training data."""

    documents: int  # the distinct ones that were found
    share: float  # of its distinct documents
    prefix: str  # a training dataset that has some of them


def hashes_of(ids: NDArray[np.integer], lengths: NDArray[np.integer]) -> NDArray[np.uint64]:
    """Hashes documents that lie end to end."""
    wide = ids.astype("<i4")
    bounds = pairwise([0, *np.cumsum(lengths).tolist()])
    return np.frombuffer(b"".join(hashlib.sha256(wide[a:b].data).digest()[:8] for a, b in bounds), HASH)


def checkable(files: Sequence["TokenFile"]) -> list["TokenFile"]:
    """Returns the files that have stored hashes, and as many of the others as can be read quickly."""
    chosen = []
    room = _MOST_COMPUTED_TOKENS
    for file in sorted(files, key=lambda file: file.tokens):
        room -= 0 if _has_stored_hashes(file) else file.tokens
        if room >= 0 or _has_stored_hashes(file):
            chosen.append(file)
    return chosen


def find_overlaps(sets: Sequence[Sequence["TokenFile"]], training: Sequence["TokenFile"]) -> list[Overlap]:
    """Returns an overlap for each validation set. All files are `checkable`."""
    wanted = [np.unique(np.concatenate([np.empty(0, HASH), *map(_all_hashes, files)])) for files in sets]
    probes = np.concatenate([hashes[:_PROBES] for hashes in wanted])  # the least hashes are a fair sample
    is_found = [np.zeros(len(hashes), bool) for hashes in wanted]
    prefixes = [""] * len(sets)
    for file in training:
        present = _hashes_around(file, probes)
        for number, hashes in enumerate(wanted):
            if (hits := np.isin(hashes, present)).any():
                is_found[number] |= hits
                prefixes[number] = file.prefix
    return [
        Overlap(int(found.sum()), float(max(found.mean(), found[:_PROBES].mean())) if prefix else 0.0, prefix)
        for found, prefix in zip(is_found, prefixes, strict=True)
    ]


def _has_stored_hashes(file: "TokenFile") -> bool:
    return bool(file.metadata and file.metadata.hashes_checksum) and file.has_beside(".hashes")


def _all_hashes(file: "TokenFile") -> NDArray[np.uint64]:
    if _has_stored_hashes(file):
        stored = open_file(f"{file.prefix}.hashes")
        return np.frombuffer(stored.read(0, stored.size // 8 * 8), HASH)
    bounds = file.document_bounds()
    # A few million tokens at a time.
    cuts = np.unique([*bounds.searchsorted(np.arange(0, file.tokens, 2**22)), len(bounds) - 1])
    parts = [bounds[first : last + 1] for first, last in pairwise(cuts)]
    return np.concatenate(
        [hashes_of(file.read(int(part[0]), int(part[-1] - part[0])), np.diff(part)) for part in parts]
    )


def _hashes_around(file: "TokenFile", probes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Returns all of a file's hashes, or of a large file those near the probes."""
    if not _has_stored_hashes(file):
        return _all_hashes(file)
    stored = open_file(f"{file.prefix}.hashes")
    count = stored.size // 8
    # Hashes are uniform, so one lies this near to its expected place in all but 1 of 30 million files.
    reach = 3 * math.isqrt(count) + 4
    if count <= 2 * reach * len(probes):
        return _all_hashes(file)
    starts = (min(max(int(probe) * count // 2**64 - reach, 0), count - 2 * reach) for probe in probes)
    return np.frombuffer(b"".join(stored.read(8 * start, 16 * reach) for start in starts), HASH)
