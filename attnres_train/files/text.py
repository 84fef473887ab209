"""Text as editors save it."""

import io
import json
from typing import Any, TextIO


def as_text(stream: Any, errors: str = "strict") -> TextIO:
    """Decodes a buffered stream in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark. Line ends become LF."""
    encoding = json.detect_encoding(stream.peek(4)[:4])
    if encoding in ("utf-16", "utf-32"):
        return io.TextIOWrapper(stream, encoding)
    return io.TextIOWrapper(stream, "utf-8-sig", errors)
