"""The `tiles` row: phase 1 of the depth read with other tiles."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from benchmarks.speed.arms import Arms, Result
from benchmarks.speed.residual_path import Case, time_path


def tiles(arms: Arms) -> Iterator[tuple[str, Any]]:
    """Other tiles for phase 1. The product's are fixed in kernels/fused/read.py, so that runs repeat bit for bit."""
    case = Case(128, 3, 4, 3) if arms.is_rehearsal else Case(2304, 16384, 54, 6)
    shapes = [(64, 4, 3)] if arms.is_rehearsal else list(product((128, 256, 512), (2, 4, 8), (2, 4)))
    if not arms.is_rehearsal:
        arms.together([(_time_tile, (case._replace(tokens=256), *shape)) for shape in shapes], share=0.4)
    for shape in shapes:
        result = arms.peer(_time_tile, case, *shape, share=0.5)
        times = {name: ms for name, ms in result.get("profile_ms", {}).items() if "read_" in name}
        yield "TILE={} num_warps={} num_stages={}".format(*shape), times or result


def _time_tile(device: torch.device, case: Case, tile: int, warps: int, stages: int) -> Result:
    from attnres_train.kernels.fused.read import TILES

    TILES.update(dict.fromkeys(TILES, {"TILE": tile, "num_warps": warps, "num_stages": stages}))  # noqa: RUF024
    return time_path(device, "ours", case)
