"""Norms and routing by layer. They are launched without a wait for the device, and read when the step is logged."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from attnres_parallel.params.optimizer_shard import OptimizerShard
from attnres_train.training.engine import Engine

# An update's norm needs the old weights. Of a larger span only a sample is kept, so that no run needs more memory.
LARGEST_WHOLE_SPAN = 2**20
SAMPLE_STRIDE = 61  # a prime, so that it meets every column of a matrix

Figures = dict[str, dict[str, float]]  # by quantity, then by layer


class _Span(NamedTuple):
    """Consecutive values of one layer that this rank updates."""

    layer: str
    owned: OptimizerShard
    start: int
    stop: int

    @property
    def stride(self) -> int:
        return 1 if self.stop - self.start <= LARGEST_WHOLE_SPAN else SAMPLE_STRIDE


class LayerProbe:
    """One rank's share of the figures by layer."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._spans = [span for owned in engine.optimizer_shards if not owned.is_copy for span in _spans_of(owned)]
        self._norms: dict[str, Sequence[Tensor]] = {}

    @contextmanager
    def around_update(self) -> Iterator[None]:
        gradients = [span.owned.owned_gradients[span.start : span.stop] for span in self._spans]
        self._norms = {"grad_norm": _norms(gradients)}
        changes = [values.clone() for values in self._samples()]
        yield
        if changes:
            torch._foreach_sub_(changes, self._samples())
        self._norms["weight_norm"] = _norms([span.owned.master[span.start : span.stop] for span in self._spans])
        self._norms["update_norm"] = _norms(changes)

    def squares(self) -> Figures:
        """Returns the squares of the norms, which add up over the ranks."""
        squares: Figures = {name: defaultdict(float) for name in self._norms}
        for name, norms in self._norms.items():
            for span, norm in zip(self._spans, torch.stack(list(norms)).tolist() if norms else [], strict=True):
                squares[name][span.layer] += norm**2 * (span.stride if name == "update_norm" else 1)
        return squares

    def by_hooks(self) -> Figures:
        """All ranks call this together. One rank of each stage gets its layers' figures, such as the routers'."""
        figures = self._engine.model.by_sublayer()
        if self._engine.groups.tp_cp_dp.rank():
            return {}
        return {name: {layer_of(sublayer): value for sublayer, value in figures[name].items()} for name in figures}

    def _samples(self) -> list[Tensor]:
        return [span.owned.master[span.start : span.stop : span.stride] for span in self._spans]


def joined(squares: Sequence[Figures], hooks: Sequence[Figures]) -> Figures:
    """Returns the job's figures, from each rank's."""
    sums: Figures = defaultdict(lambda: defaultdict(float))
    for figures in (*squares, *hooks):
        for name, by_layer in figures.items():
            for layer, value in by_layer.items():
                sums[name][layer] += value
    return {
        name: {layer: math.sqrt(value) if name in squares[0] else value for layer, value in sorted(by_layer.items())}
        for name, by_layer in sums.items()
    }


def layer_of(tensor: str) -> str:
    """Returns `layer_03`, `mtp_0`, `embedding` or `head`, from a tensor's name."""
    kind, _, rest = tensor.partition(".")
    number = rest.partition(".")[0]
    return {"layers": f"layer_{number:0>2}", "mtp": f"mtp_{number}", "output": "head"}.get(kind, kind)


def _spans_of(owned: OptimizerShard) -> Iterator[_Span]:
    span = None
    for piece in owned.pieces:
        layer = layer_of(piece.logical.name)
        if span and (span.layer, span.stop) == (layer, piece.offset):
            span = span._replace(stop=piece.stop)
            continue
        if span:
            yield span
        span = _Span(layer, owned, piece.offset, piece.stop)
    if span:
        yield span


def _norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors) if tensors else []
