"""Attention Residuals (Kimi Team, arXiv 2603.15031): each sublayer reads a softmax mix of earlier outputs.

The sources are the embedding (block 0), each finished block (the sum of its own sublayers' outputs), and
the partial sum of the current block. Full AttnRes is the case of one sublayer a block.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from attnres_parallel.pipeline.plan import Carried
from attnres_parallel.pipeline.state import DepthState
from attnres_train.kernels.choice import choose_kernels
from attnres_train.residual.config import ResidualConfig
from attnres_train.residual.scheme import RunSublayer, Scheme

if TYPE_CHECKING:
    from attnres_train.model.builder import Builder


class AttnRes(Scheme):
    vectors_per_read = 3

    def __init__(self, config: ResidualConfig, reads: Sequence[int], build: Builder) -> None:
        super().__init__(config, reads, build)
        self.kernels = choose_kernels(config.kernels, build.groups.device, build.store.dtype)
        self.queries, self.key_norms = nn.ParameterDict(), nn.ParameterDict()
        for read in reads:
            name, hidden = build.model.read_name(read), build.model.hidden
            self.queries[str(read)] = build.query(f"{name}.depth_query", hidden)
            self.key_norms[str(read)] = build.gain(f"{name}.depth_key_norm", hidden)

    @staticmethod
    def carried(config: ResidualConfig, sublayers: int, depth: int) -> Carried:
        finished, inside = divmod(depth, _block_size(config))
        if inside and depth == sublayers:  # the last block is short
            finished, inside = finished + 1, 0
        return Carried(blocks=tuple(range(1 + finished)), live=int(inside > 0))

    def starts_segment(self, sublayer: int) -> bool:
        return sublayer % _block_size(self.config) == 0

    def start(self, embedding: Tensor) -> DepthState:
        return DepthState(blocks={0: embedding})

    def advance(self, state: DepthState, segment: range, run: RunSublayer) -> DepthState:
        queries = self._folded_queries(segment)
        mixes, lses, blocks = self.kernels.read_blocks(queries, list(state.blocks.values()), self.eps)
        # A partial sum from an earlier segment enters as the first update.
        update, partial = state.live[0] if state.live else None, None
        for sublayer, lse, query in zip(segment, lses, queries.unbind(), strict=True):
            gain = self.norms[str(sublayer)]
            normed, partial = self.kernels.merge_and_norm(mixes.pop(0), lse, query, gain, update, partial, self.eps)
            update = run(sublayer, normed)
        assert update is not None
        total = update if partial is None else partial + update
        if self.carried(self.config, self.sublayers, segment.stop).live:
            return DepthState(dict(enumerate(blocks)), (total,))
        return DepthState(dict(enumerate([*blocks, total])))

    def finish(self, state: DepthState) -> Tensor:
        queries, gain = self._folded_queries([self.sublayers]), self.norms[str(self.sublayers)]
        (mix,), (lse,), _ = self.kernels.read_blocks(queries, list(state.blocks.values()), self.eps)
        return self.kernels.merge_and_norm(mix, lse, queries[0], gain, None, None, self.eps)[0]

    def _folded_queries(self, reads: Sequence[int]) -> Tensor:
        """Only the product of a query and its key norm's gain matters to the read."""
        return torch.stack([self.queries[str(read)] * self.key_norms[str(read)] for read in reads])


def _block_size(config: ResidualConfig) -> int:
    return 1 if config.name == "full" else config.block_size
