"""The `tiles` row: both forms of the depth read's phase 1 with other tiles.

The product's are fixed in kernels/fused/, so that runs repeat bit for bit.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from benchmarks.speed.arms import Arms, Result
from benchmarks.speed.residual_path import Case, time_path
from benchmarks.speed.rows import MAIN_CASE

Tile = dict[str, Any]


def _grid(**axes: tuple[Any, ...]) -> list[Tile]:
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


TILES = {
    "unpadded": _grid(columns=(20, 10, 40), registers=(120, 72), prefetch=(True, False)),
    "ours": _grid(TILE=(128, 256, 512), num_warps=(2, 4, 8), num_stages=(2, 4)),
}


def tiles(arms: Arms) -> Iterator[tuple[str, Any]]:
    case = Case(128, 3, 4, 3) if arms.is_rehearsal else MAIN_CASE
    trials = [(arm, tile) for arm, own in TILES.items() for tile in own[: 1 if arms.is_rehearsal else None]]
    if not arms.is_rehearsal:
        arms.error_guard([(_time_tile, (case._replace(tokens=256), *trial)) for trial in trials], share=0.4)
    timed: set[str] = set()
    for arm, tile in trials:
        result = arms.peer(_time_tile, case, arm, tile, share=0.5)
        timed |= set() if "error" in result else {arm}
        # The whole path's time too, since the padded form leaves the queries' gradient to matrix products.
        times = {"busy_ms": result.get("busy_ms"), **result.get("profile_ms", {})}
        shown = {name: ms for name, ms in times.items() if any(word in name for word in ("busy", "read_", "unpadded_"))}
        yield (
            " ".join([arm, *(f"{key}={value}" for key, value in tile.items())]),
            result if "error" in result else shown,
        )
    arms.one_of_ours_failed |= timed != TILES.keys()  # a single tile may well not fit


def _time_tile(device: torch.device, case: Case, arm: str, tile: Tile) -> Result:
    from attnres_train.kernels.fused import padded, unpadded

    if arm == "unpadded":
        unpadded.TILE = unpadded.Tile(**tile)
    else:
        padded.TILES.update(dict.fromkeys(padded.TILES, tile))
    return time_path(device, arm, case)
