"""A list of every layer's kind of attention, and the keys that stand for it."""

from collections.abc import Sequence
from typing import Any


def repeated(pattern: Sequence[str], last: str | None, layers: int) -> list[str]:
    kinds = [pattern[layer % len(pattern)] for layer in range(layers)]
    return [*kinds[:-1], last or kinds[-1]]


def shortest_pattern(kinds: list[str]) -> dict[str, Any]:
    return next(
        {"attention": kinds[:length], "last_attention": last}
        for length in range(1, len(kinds) + 1)
        for last in (None, kinds[-1])
        if repeated(kinds[:length], last, len(kinds)) == kinds
    )
