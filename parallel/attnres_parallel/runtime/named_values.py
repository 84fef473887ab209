"""Reduces named numbers over all ranks, of which each may have only some of the names."""

import math
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from attnres_parallel.runtime.collectives import all_reduce
from attnres_parallel.runtime.groups import Groups


class NamedAllReduce:
    """Takes one all-reduce on the device. Only when a rank has a new name do the ranks talk on the host."""

    def __init__(self, groups: Groups, takes_maximum: bool = False) -> None:
        self._groups = groups
        self._operation = dist.ReduceOp.MAX if takes_maximum else dist.ReduceOp.SUM
        self._absent = -math.inf if takes_maximum else 0.0
        self._names: list[str] | None = None

    def __call__(self, values: Mapping[str, Tensor | float]) -> dict[str, float]:
        """All ranks call this together. The result has every name that any of them has ever given."""
        if self._names is None:
            self._names = self._everyones_names(values)
        has_new_name = not values.keys() <= set(self._names)
        ordered = [float(has_new_name), *(values.get(name, self._absent) for name in self._names)]
        on_host = [0.0 if isinstance(value, Tensor) else value for value in ordered]
        vector = torch.tensor(on_host, dtype=torch.float64, device=self._groups.device)
        for place, value in enumerate(ordered):
            if isinstance(value, Tensor):
                vector[place] = value
        any_new_name, *reduced = all_reduce(vector, self._groups.world, self._operation).tolist()
        if not any_new_name:
            return dict(zip(self._names, reduced, strict=True))
        self._names = self._everyones_names([*self._names, *values])
        return self(values)

    def _everyones_names(self, names: Iterable[str]) -> list[str]:
        control = self._groups.control
        by_rank = control.gather_on_first_rank(list(names))
        return control.from_rank(0, sorted({name for rank_names in by_rank for name in rank_names}))
