"""Manifold-constrained hyper-connections (DeepSeek-AI, arXiv 2512.24880).

Four streams run side by side. From all of them each token gets three sets of coefficients: `pre` mixes the
streams into the sublayer's input, `post` spreads its output over them, and `carry`, which is doubly
stochastic, mixes them with each other. The head reads their sum.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnres_parallel.pipeline.plan import Carried
from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.roles import Role
from attnres_train.model.draws import constant, normal
from attnres_train.residual.scheme import Connection, Scheme, Weight
from attnres_train.residual.sums import weighted_sum

STREAMS = 4
_SINKHORN_ITERATIONS = 20


class MHC(Scheme):
    """Four streams, with learned mixing between them."""

    def weights(self, read: int) -> dict[str, Weight]:
        if read == self.sublayers:
            return super().weights(read)
        # At first, sublayers take turns over the streams, write to all alike, and barely mix them.
        pre = [2.0 if stream == read % STREAMS else -2.0 for stream in range(STREAMS)]
        carry = (4 * (torch.eye(STREAMS) - 1)).flatten().tolist()
        sizes = self._sizes(read)
        return super().weights(read) | {
            "mhc_projection": Weight((sum(sizes), STREAMS * self.hidden), Role.TABLE, normal(0.02)),
            "mhc_scales": Weight((len(sizes),), Role.SMALL, constant(0.01)),
            "mhc_bias": Weight((sum(sizes),), Role.SMALL, constant([*pre, *[0.0] * STREAMS, *carry][: sum(sizes)])),
        }

    def carried(self, depth: int) -> Carried:
        return Carried(live=STREAMS)

    def start(self, embedding: Tensor) -> DepthState:
        return DepthState(live=(embedding,) * STREAMS)

    def connect(self, state: DepthState, read: int) -> Connection:
        streams = state.live
        if read == self.sublayers:
            return Connection(torch.stack(streams).sum(0), lambda _: state)
        projected = self.normalise(torch.cat(streams, dim=1)) @ self.weight(read, "mhc_projection").T
        sizes = self._sizes(read)
        parts = (
            projected.float().split(sizes, 1),
            self.weight(read, "mhc_scales"),
            self.weight(read, "mhc_bias").split(sizes),
        )
        logits = [part * scale + bias for part, scale, bias in zip(*parts, strict=True)]
        pre = logits[0].sigmoid()
        post = 2 * logits[1].sigmoid()
        if logits[2:]:
            carry = _doubly_stochastic(logits[2].unflatten(1, (STREAMS, -1)))
        else:
            carry = torch.eye(STREAMS, device=pre.device).expand(len(pre), -1, -1)

        def write(output: Tensor) -> DepthState:
            weights = torch.cat([carry, post.unsqueeze(2)], dim=2).permute(1, 2, 0).unsqueeze(3)  # [to, from, T, 1]
            return DepthState(live=tuple(weighted_sum(row, [*streams, output]) for row in weights))

        return Connection(weighted_sum(pre.T.unsqueeze(2), streams), write, torch.cat([pre, post, carry.flatten(1)], 1))

    def mixing(self, coefficients: Sequence[list[float]]) -> list[list[float]]:
        contents = torch.ones(STREAMS, 1)
        rows = []  # of each stream, by source
        for means in coefficients[:-1]:
            pre, post, carry = torch.tensor(means).split([STREAMS, STREAMS, STREAMS**2])
            rows.append((pre @ contents).tolist())
            contents = torch.cat([carry.view(STREAMS, STREAMS) @ contents, post.unsqueeze(1)], dim=1)
        return [*rows, contents.sum(0).tolist()]

    def _sizes(self, read: int) -> list[int]:
        """The sizes of pre, post and carry.

        A carry has no effect on equal streams or on their sum, and would learn noise.
        """
        return [STREAMS, STREAMS, STREAMS**2] if 0 < read < self.sublayers - 1 else [STREAMS, STREAMS]


def _doubly_stochastic(logits: Tensor) -> Tensor:
    """Sinkhorn-Knopp on [T, to, from], in log space. It ends on the rows, so that no stream can grow."""
    for _ in range(_SINKHORN_ITERATIONS):
        logits = logits.log_softmax(1).log_softmax(2)
    return logits.exp()
