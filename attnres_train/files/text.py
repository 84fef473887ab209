"""Text as editors save it."""

import io
from typing import Any, TextIO

from charset_normalizer.utils import identify_sig_or_bom


def as_text(stream: Any, errors: str = "strict") -> TextIO:
    """A buffered binary stream in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark. Line ends become LF."""
    marked, _ = identify_sig_or_bom(stream.peek(4))
    return (
        io.TextIOWrapper(stream, marked)
        if marked in ("utf_16", "utf_32")
        else io.TextIOWrapper(stream, "utf-8-sig", errors)
    )
