"""QK-clip: after each update, heads whose logits have passed a limit get their query and key weights scaled down."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnres_parallel.runtime.collectives import all_reduce
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.builder import Builder
from attnres_train.model.update_hook import ScaleRows, UpdateHook


class QKClip(UpdateHook):
    """Serves softmax attention, which reports the largest logit of each of this rank's heads."""

    def __init__(self, sublayers: Sequence[Any], build: Builder) -> None:
        super().__init__(sublayers, build)
        assert build.qk_clip
        self._limit = build.qk_clip
        self._logits = torch.empty(len(sublayers), build.model.heads, device=build.groups.device)

    def begin_step(self) -> None:
        self._logits.fill_(-torch.inf)

    def collect(self, reports: Mapping[int, Tensor], aux: AuxOutputs) -> None:
        for place, logits in reports.items():
            self._logits[place, self.sublayers[place].own_heads].clamp_(min=logits)

    def reduce(self) -> dict[str, Tensor]:
        return {"max_attention_logit": all_reduce(self._logits, self.groups.tp_cp_dp, dist.ReduceOp.MAX).max()}

    def after_update(self, scale_rows: ScaleRows) -> None:
        scales: dict[str, Tensor] = {}
        for attention, logits in zip(self.sublayers, self._logits, strict=True):
            scales |= attention.row_scales(self._limit / logits.clamp(min=self._limit))
        scale_rows(scales)
