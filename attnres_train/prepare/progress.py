"""What the user reads on stderr: progress, what was left out, and the closing summary."""

import sys
import time
from collections import Counter
from datetime import timedelta

from attnres_train.data.metadata import Metadata


class Skipped:
    """Counts what is left out, by kind, and keeps the first place of each as an example."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, object] = {}

    def add(self, kind: str, place: object) -> None:
        self._counts[kind] += 1
        self._examples.setdefault(kind, place)

    def lines(self) -> list[str]:
        return [
            f"skipped {_counted(count, kind)}{', such as' if count > 1 else ':'} {self._examples[kind]}"
            for kind, count in self._counts.items()
        ]


class ProgressLine:
    """One line that is redrawn on a terminal, and a line now and then in a log."""

    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = total_bytes
        self._on_terminal = sys.stderr.isatty()
        self._started = time.monotonic()
        self._next_line_at = 2.0
        self._line_is_open = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def update(self, bytes_read: int, tokens: int) -> None:
        seconds = self.seconds
        if seconds < self._next_line_at:
            return
        self._next_line_at = seconds + (0.5 if self._on_terminal else 30)
        done = bytes_read / max(self._total_bytes, bytes_read)
        left = timedelta(seconds=round(seconds * (1 - done) / done))
        line = f"{done:4.0%} read, {tokens:,} tokens, {tokens / seconds:,.0f} tokens/s, {left} left"
        sys.stderr.write(f"\r{line}\x1b[K" if self._on_terminal else f"{line}\n")
        self._line_is_open = self._on_terminal

    def close(self) -> None:
        if self._line_is_open:
            sys.stderr.write("\n")


def summarize(prefix: str, metadata: Metadata, files_read: Counter[str], skipped: Skipped, seconds: float) -> None:
    files = ", ".join(_counted(count, f"{form} file") for form, count in files_read.items())
    lines = [
        f"read {files}: {metadata.text_bytes:,} bytes of text in {seconds:.1f} s",
        *skipped.lines(),
        f"tokenizer {metadata.tokenizer}: {metadata.vocab_size:,} ids, documents end with {metadata.eod_id}",
        f"wrote {_counted(metadata.documents, 'document')}, {metadata.tokens:,} tokens "
        f"to {prefix}.bin, .idx and .meta.json",
    ]
    print("\n".join(lines), file=sys.stderr)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
