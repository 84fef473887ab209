"""The state of FP8's delayed scaling: each tensor's largest magnitudes in the last steps, over the whole job.

Scales change only between steps, so a recomputed pass rounds as the first did, whatever the microbatches are.
Shapes: P products, 3 operands (input, weight, output gradient), HISTORY steps.
"""

import re
from collections.abc import Sequence

import torch
import torch.distributed as dist

from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.collectives import all_reduce
from attnres_parallel.runtime.groups import Groups

HISTORY = 32  # part of the checkpoint format
_LARGEST = (448.0, 448.0, 57344.0)  # of E4M3, and of E5M2 for gradients


class DelayedScales:
    """The amax history of a rank's GEMMs, and the scales that follow from it."""

    def __init__(self, names: Sequence[str], groups: Groups) -> None:
        """A layer's experts share their scales, so that no name depends on the layout."""
        self._names = [re.sub(r"\.experts\.\d+\.", ".experts.", name) for name in names]
        self._group = groups.tp_cp_dp
        self._history = torch.zeros(len(names), 3, HISTORY, device=groups.device)
        self._largest = torch.tensor(_LARGEST, device=groups.device)
        # [P, 3, 1]. The kernels read the first and raise the second, in place.
        self.scales, self.seen = torch.zeros(2, len(names), 3, 1, device=groups.device)
        self.is_known: list[list[bool]] = []

    def begin_passes(self) -> None:
        """Where there is no history yet, the caller must scale by the tensor itself."""
        scales = self._largest / self._history.amax(2)
        self.scales.copy_(scales.unsqueeze(2))
        self.is_known = scales.isfinite().tolist()
        self.seen.zero_()

    def update(self) -> None:
        seen = all_reduce(self.seen.clone(), self._group, dist.ReduceOp.MAX)
        # An infinity would make the scale zero for as long as it is remembered.
        self._history.copy_(torch.cat([seen.nan_to_num(0.0, 0.0), self._history[:, :, :-1]], dim=2))

    def shards(self) -> list[Shard]:
        """A run may take up delayed scaling when it resumes."""
        pairs = zip(self._names, self._history, strict=True)
        return [Shard(f"fp8/{name}", (3, HISTORY), (0, 0), history, is_optional=True) for name, history in pairs]
