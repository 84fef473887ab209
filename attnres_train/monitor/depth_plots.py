"""Draws the depth diagnostics, of one step or of several experiments side by side.

With L sublayers there are L + 1 reads: read 2i feeds layer i's attention, read 2i + 1 its MLP, and read L the output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from attnres_train.monitor.drawing import Floats, add_legend, literal, wrapped

PROFILES = {
    "output_rms": "RMS of the output",
    "input_rms": "RMS of the read",
    "gradient_norm": "gradient norm",
    "entropy": "depth-weight entropy, nats",
}
MATRICES = ("depth_weights", "mixing")
_SUBLAYERS = ("attention", "MLP")
_MOST_MAPS_IN_A_ROW = 4


@dataclass(frozen=True)
class Depth:
    """One experiment's diagnostics. A key that it lacks is absent, and a missing value is NaN."""

    label: str
    colour: str
    values: dict[str, Floats]


def depth_figures(row: dict[str, Any]) -> dict[str, Figure]:
    """The figures of one row of diagnostics.jsonl, by name."""
    return compare_depths([Depth(f"step {row['step']}", "C0", as_arrays(row))])


def compare_depths(depths: Sequence[Depth]) -> dict[str, Figure]:
    figures = {}
    if any(key in depth.values for depth in depths for key in PROFILES):
        figures["profiles"] = _profiles(depths)
    if attending := [depth for depth in depths if "depth_weights" in depth.values]:
        figures["depth_weights"] = _weight_maps(attending)
    if mixing := [depth for depth in depths if "mixing" in depth.values]:
        figures["mixing"] = _mixing_maps(mixing)
    return figures


def as_arrays(row: dict[str, Any]) -> dict[str, Floats]:
    """Ragged rows are padded with NaN."""
    arrays = {key: np.array(row[key], dtype=float) for key in PROFILES if row.get(key)}
    for key in filter(row.get, MATRICES):
        width = max(map(len, row[key]))
        arrays[key] = np.array([[*weights, *[None] * (width - len(weights))] for weights in row[key]], dtype=float)
    return {key: np.where(np.isfinite(array), array, np.nan) for key, array in arrays.items()}


def _profiles(depths: Sequence[Depth]) -> Figure:
    """Attention and the MLP get a row each, since on one line they would zigzag."""
    keys = [key for key in PROFILES if any(key in depth.values for depth in depths)]
    figure = Figure(figsize=(1 + 3 * len(keys), 5.6), layout="constrained")
    grid = figure.subplots(2, len(keys), sharex=True, squeeze=False)
    for parity, sublayer in enumerate(_SUBLAYERS):
        grid[parity, 0].set_ylabel(sublayer, size="large")
        for axes, key in zip(grid[parity], keys, strict=True):
            lines = [(depth.values[key][parity::2], depth.colour) for depth in depths if key in depth.values]
            for values, colour in lines:
                axes.plot(values, color=colour, marker=".")
            _scale_to(axes, np.concatenate([values for values, _ in lines]))
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
            axes.grid(alpha=0.25)
            axes.set(**({"xlabel": "layer"} if parity else {"title": PROFILES[key]}))
    add_legend(figure, [(depth.label, Line2D([], [], color=depth.colour, marker=".")) for depth in depths])
    return figure


def _scale_to(axes: Axes, values: Floats) -> None:
    values = values[np.isfinite(values)]
    if values.size and 0 < 30 * values.min() < values.max():
        axes.set_yscale("log")
    else:
        axes.update_datalim([(0, 0)])  # from zero, so that a flat profile looks flat


def _weight_maps(depths: Sequence[Depth]) -> Figure:
    panels = [(depth, parity) for depth in depths for parity in range(2)]
    figure, grid = _map_grid(len(panels))
    for axes, (depth, parity) in zip(grid, panels, strict=True):
        weights = depth.values["depth_weights"][parity::2]
        image = axes.imshow(weights, norm=_root_scale(1), aspect="auto", interpolation="nearest")
        axes.set(xlabel="source (0 is the embedding)", ylabel="layer")
        axes.set_title(f"{literal(wrapped(depth.label, 34))}\nbefore {('attention', 'the MLP')[parity]}", size="medium")
        _number_rows(axes, len(weights), ends_in_output=parity == 0)
    figure.colorbar(image, ax=grid, label="mean depth weight", aspect=30)
    return figure


def _mixing_maps(depths: Sequence[Depth]) -> Figure:
    """Each has its own scale, since some schemes' weights are negative or above 1."""
    figure, grid = _map_grid(len(depths))
    for axes, depth in zip(grid, depths, strict=True):
        mixing = depth.values["mixing"]
        known = np.nan_to_num(mixing)
        limit = float(np.abs(known).max()) or 1.0
        scale, colours = (Normalize(-limit, limit), "coolwarm") if known.min() < 0 else (_root_scale(limit), "viridis")
        image = axes.imshow(mixing, colours, norm=scale, aspect="auto", interpolation="nearest")
        axes.set(xlabel="sublayer output (0 is the embedding)", ylabel="read")
        axes.set_title(literal(wrapped(depth.label, 34)), size="medium")
        _number_rows(axes, len(mixing), ends_in_output=True)
        figure.colorbar(image, ax=axes, label="mean weight")
    return figure


def _root_scale(limit: float) -> Normalize:
    """On a linear scale, the weights of a read with dozens of sources would all look like zero."""
    return PowerNorm(0.5, vmin=0, vmax=limit)


def _map_grid(count: int) -> tuple[Figure, list[Axes]]:
    columns = min(count, _MOST_MAPS_IN_A_ROW)
    rows = -(-count // columns)
    figure = Figure(figsize=(min(13, 4.4 * columns), 3.8 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _number_rows(axes: Axes, count: int, ends_in_output: bool) -> None:
    stride = -(-count // 9)
    labels = {row: str(row) for row in range(0, count - stride * ends_in_output, stride)}
    labels |= {count - 1: "out"} if ends_in_output else {}
    axes.set_yticks(list(labels), list(labels.values()))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
