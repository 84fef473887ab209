"""What the user reads on stderr: progress, what was left out, and the closing summary."""

import sys
from collections import Counter
from typing import Any

from tqdm import tqdm

from attnres_train.data.metadata import Metadata


class Skipped:
    """Counts what is left out, by kind, and keeps the first place of each as an example."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], object] = {}

    def add(self, kind: str, place: object, verb: str = "skipped") -> None:
        self._counts[verb, kind] += 1
        self._examples.setdefault((verb, kind), place)

    def lines(self) -> list[str]:
        return [
            f"{verb} {_counted(count, kind)}{', such as' if count > 1 else ':'} {self._examples[verb, kind]}"
            for (verb, kind), count in self._counts.items()
        ]


def progress_bar(total_bytes: int) -> "tqdm[Any]":
    """Redrawn twice a second on a terminal, and now and then in a log."""
    return tqdm(total=total_bytes, unit="B", unit_scale=True, delay=2, mininterval=0.5 if sys.stderr.isatty() else 30)


def summarize(prefix: str, metadata: Metadata, files_read: Counter[str], skipped: Skipped, seconds: float) -> None:
    files = ", ".join(_counted(count, f"{form} file") for form, count in files_read.items())
    optional = {
        ".mask": metadata.mask_checksum,
        ".tokenizer.zip": metadata.tokenizer_checksum,
        ".hashes": metadata.hashes_checksum,
    }
    endings = [".bin", ".idx", ".meta.json", *(ending for ending, checksum in optional.items() if checksum)]
    lines = [
        f"read {files}: {metadata.text_bytes:,} bytes of text in {seconds:.1f} s",
        *skipped.lines(),
        f"tokenizer {metadata.tokenizer}: {metadata.vocab_size:,} ids, documents end with {metadata.eod_id}",
        f"wrote {_counted(metadata.documents, 'document')}, {metadata.tokens:,} tokens "
        f"to {prefix}{', '.join(endings[:-1])} and {endings[-1]}",
    ]
    print("\n".join(lines), file=sys.stderr)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
