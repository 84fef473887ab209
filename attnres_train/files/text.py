"""Text as editors save it."""

import io
from typing import Any, TextIO

from charset_normalizer import is_binary
from charset_normalizer.utils import identify_sig_or_bom


def as_text(stream: Any, errors: str = "strict") -> TextIO:
    """A buffered binary stream in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark. Line ends become LF."""
    marked, _ = identify_sig_or_bom(stream.peek(4))
    return (
        io.TextIOWrapper(stream, marked)
        if marked in ("utf_16", "utf_32")
        else io.TextIOWrapper(stream, "utf-8-sig", errors)
    )


def is_marked_noise(stream: Any) -> bool:
    """Whether binary data merely begins like UTF-16 or UTF-32. Nearly any bytes decode as those."""
    start = stream.peek(4096)[:4096]
    return identify_sig_or_bom(start)[0] in ("utf_16", "utf_32") and all(
        is_binary(start[: len(start) - cut])
        for cut in range(4)  # the last character may be cut
    )
