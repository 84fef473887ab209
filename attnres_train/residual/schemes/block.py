"""Attention Residuals (Kimi Team, arXiv 2603.15031): each sublayer reads a softmax mix of earlier outputs.

The sources are the embedding (block 0), each finished block (the sum of its own sublayers' outputs), and
the partial sum of the current block. `connect` is the definition, with every option. Where the options allow,
training takes the two-phase form in `advance` instead. Shapes: N sources, G heads.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial as bind

import torch
from torch import Tensor

from attnres_parallel.pipeline.plan import Carried
from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.roles import Role
from attnres_parallel.runtime.errors import require
from attnres_train.kernels.choice import DepthKernels, choose_kernels
from attnres_train.kernels.fast_paths import FastPaths
from attnres_train.kernels.segment import Segment
from attnres_train.model.draws import constant
from attnres_train.residual.scheme import Connection, RunSublayer, Scheme, Weight
from attnres_train.residual.sums import weighted_sum

_TWO_PHASE_OPTIONS = {"weighting": "softmax", "query": "learned", "key_norm": True, "heads": 1}


class BlockAttnRes(Scheme):
    """Attends over the sums of blocks of `residual.block_size` sublayers."""

    attends = True
    kernels: DepthKernels | None = None

    @property
    def block_size(self) -> int:
        return self.config.block_size

    @property
    def is_two_phase(self) -> bool:
        return not self._unfused_options()

    def weights(self, read: int) -> dict[str, Weight]:
        """Whatever the query is made of starts at zero, which weighs all sources alike."""
        weights = super().weights(read)
        zero = constant(0.0)
        carried = self.carried(read)
        match self.config.query:
            case "learned":
                weights["depth_query"] = Weight((self.hidden,), Role.QUERY, zero)
            case "input":
                weights["depth_query_projection"] = Weight((self.hidden, self.hidden), Role.MATRIX, zero)
            case "none":
                count = (len(carried.blocks) + carried.live) * self.config.heads
                return weights | {"depth_logits": Weight((count,), Role.QUERY, zero)}
        if self.config.key_norm:
            weights["depth_key_norm"] = Weight((self.hidden,), Role.SMALL, constant(1.0))
        return weights

    def carried(self, depth: int) -> Carried:
        finished, inside = divmod(depth, self.block_size)
        if inside and depth == self.sublayers:  # the last block is short
            finished = finished + 1
            inside = 0
        oldest = max(1, finished + 1 - (self.config.window or finished))
        return Carried(blocks=(0, *range(oldest, finished + 1)), live=int(inside > 0))

    def norm_eps(self, read: int) -> float:
        """N equal weights give the mean of the sources. Its norm equals their sum's if epsilon shrinks with it."""
        carried = self.carried(read)
        return self.eps / (len(carried.blocks) + carried.live) ** 2 if self.config.like_sum else self.eps

    def start(self, embedding: Tensor) -> DepthState:
        return DepthState(blocks={0: embedding})

    def connect(self, state: DepthState, read: int) -> Connection:
        sources = [*state.blocks.values(), *state.live]
        heads = self.config.heads
        logits = self.config.logit_scale * self._logits(sources, read)
        weights = logits.softmax(0) if self.config.weighting == "softmax" else logits.sigmoid()
        mix = weighted_sum(weights.unsqueeze(3), [source.unflatten(1, (heads, -1)) for source in sources]).flatten(1)
        write = bind(self._write, read, state.blocks, state.live[0] if state.live else None)
        return Connection(mix, write, weights.flatten(1).T)

    def mixing(self, coefficients: Sequence[list[float]]) -> list[list[float]]:
        rows = []
        for read, weights in enumerate(coefficients):
            blocks = self.carried(read).blocks
            by_block = dict(zip([*blocks, blocks[-1] + 1], weights, strict=False))  # the partial sum, if any, is last
            rows.append([weights[0], *(by_block.get(1 + i // self.block_size, 0.0) for i in range(read))])
        return rows

    def kernels_on(self, device: torch.device, dtype: torch.dtype) -> str:
        if not (unfused := self._unfused_options()):
            return choose_kernels(self.config.kernels, device, dtype).name
        require(
            self.config.kernels != "triton",
            f"residual.kernels=triton, but the fused kernels cannot do {unfused}. Set residual.kernels=auto.",
        )
        return f"torch, which is slower: the fused kernels cannot do {unfused}"

    def choose_kernels(self, device: torch.device, dtype: torch.dtype, fast_paths: FastPaths) -> None:
        if self.is_two_phase:
            self.kernels = choose_kernels(self.config.kernels, device, dtype, fast_paths)

    def starts_segment(self, sublayer: int) -> bool:
        return sublayer % self.block_size == 0

    def advance(self, state: DepthState, segment: range, run: RunSublayer) -> DepthState:
        if self.kernels is None:
            return super().advance(state, segment, run)
        vectors = self._vectors(self.kernels, segment)
        mixes, lses, blocks = self.kernels.read_blocks(vectors.queries, list(state.blocks.values()), self.eps)
        # A partial sum from an earlier segment enters as the first update.
        update = state.live[0] if state.live else None
        partial = None
        for index, (sublayer, lse) in enumerate(zip(segment, lses, strict=True)):
            normed, partial = vectors.merge_and_norm(
                index, mixes.pop(0), lse, update, partial, self.eps, self.norm_eps(sublayer)
            )
            update = run(sublayer, normed)
        assert update is not None
        return self._end_segment(segment[-1], dict(zip(state.blocks, blocks, strict=True)), partial, update)

    def finish(self, state: DepthState) -> Tensor:
        if self.kernels is None:
            return super().finish(state)
        vectors = self._vectors(self.kernels, [self.sublayers])
        (mix,), (lse,), _ = self.kernels.read_blocks(vectors.queries, list(state.blocks.values()), self.eps)
        return vectors.merge_and_norm(0, mix, lse, None, None, self.eps, self.norm_eps(self.sublayers))[0]

    def _end_segment(self, last: int, blocks: dict[int, Tensor], partial: Tensor | None, output: Tensor) -> DepthState:
        return self._write(last, blocks, partial, output)

    def _write(self, sublayer: int, blocks: dict[int, Tensor], partial: Tensor | None, output: Tensor) -> DepthState:
        total = output if partial is None else partial + output
        after = self.carried(sublayer + 1)
        if after.live:
            return DepthState(blocks, (total,))
        return DepthState({number: blocks.get(number, total) for number in after.blocks})

    def _logits(self, sources: list[Tensor], read: int) -> Tensor:
        """[N, T or 1, G], in float32."""
        if self.config.query == "none":
            return self.weight(read, "depth_logits").float().view(len(sources), 1, -1)
        if self.config.query == "learned":
            query = self.weight(read, "depth_query").float()
        else:
            # From the newest source. The scale makes its logits grow about as fast as a learned query's.
            projected = self.normalise(sources[-1]) @ self.weight(read, "depth_query_projection").T
            query = projected.float() * self.hidden**-0.5
        if self.config.key_norm:
            query = query * self.weight(read, "depth_key_norm")
        return torch.stack([self._source_logits(source, query) for source in sources])

    def _source_logits(self, source: Tensor, query: Tensor) -> Tensor:
        # The key norm scales the logit, not the source, so that the backward pass keeps no copy of the source.
        logits: Tensor = (source * query).unflatten(1, (self.config.heads, -1)).sum(2)
        if not self.config.key_norm:
            return logits
        length = torch.linalg.vector_norm(source, dim=1, keepdim=True, dtype=torch.float32)
        return logits * torch.rsqrt(length.square() / self.hidden + self.eps)

    def _vectors(self, kernels: DepthKernels, reads: Sequence[int]) -> Segment:
        queries, key_gains, gains = (
            [self.weight(read, name) for read in reads] for name in ("depth_query", "depth_key_norm", "norm")
        )
        return kernels.segment(queries, key_gains, gains, self.config.logit_scale)

    def _unfused_options(self) -> str:
        chosen = {key: getattr(self.config, key) for key in _TWO_PHASE_OPTIONS}
        return " or ".join(
            f"residual.{key}={value}" for key, value in chosen.items() if value != _TWO_PHASE_OPTIONS[key]
        )
