"""What all figures share: colours, legends, and labels that are shown as typed."""

import io
import textwrap
import warnings
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_PALETTE = [to_hex(colormaps[name](index)) for name in ("tab10", "tab20b") for index in range(colormaps[name].N)]


def colour(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def literal(text: str) -> str:
    """Matplotlib reads what lies between two dollars as mathematics."""
    return text.replace("$", r"\$")


def wrapped(text: str, width: int) -> str:
    return "\n".join(textwrap.fill(line, width, max_lines=3, placeholder=" ...") for line in text.split("\n"))


def add_legend(figure: Figure, entries: Sequence[tuple[str, Artist]]) -> None:
    """Below the plots. The figure grows by the legend's height, so that a long one does not squeeze them."""
    labels = [wrapped(label, 90) for label, _ in entries]
    entry_inches = 0.8 + 0.08 * max(len(line) for label in labels for line in label.splitlines())
    columns = max(1, min(len(entries), int(figure.get_figwidth() / entry_inches)))
    handles = [handle for _, handle in entries]
    legend = figure.legend(handles, [" "] * len(labels), loc="outside lower center", ncols=columns, frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(literal(label))  # afterwards, since a legend may drop labels that start with an underscore
    lines = sum(label.count("\n") + 1 for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.22 * -(-lines // columns))


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The font has no Chinese, for one. Labels carry a number that leads to the page's tables, which are text.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
