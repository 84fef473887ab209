"""Muon: Nesterov momentum, orthogonalised one whole logical matrix at a time.

Updates are scaled to AdamW's typical size, as in "Muon is Scalable for LLM Training", so that the two can
share a learning rate. Per-head Muon, from Kimi K3, takes each head's rows of the queries, keys and values as a matrix.
Shapes: M matrices, R rows, C columns.
"""

import math

import torch
from torch import Tensor

from attnres_parallel.params.matrices import Run
from attnres_parallel.params.optimizer_shard import OptimizerShard
from attnres_parallel.runtime.fusion import fusable
from attnres_train.optim.config import MUON_BATCH_ELEMENTS, MUON_ITERATIONS, OptimConfig

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ADAMW_RMS = 0.2


class Muon:
    """Muon for one shard's matrices. It orthogonalises in `dtype` on `device`, even if its state is offloaded."""

    def __init__(self, owned: OptimizerShard, config: OptimConfig, dtype: torch.dtype, device: torch.device) -> None:
        self.owned = owned
        self._config = config
        self._dtype = dtype
        self._device = device
        self.state = {"muon_momentum": torch.zeros_like(owned.master)}
        self._matrices = owned.whole_matrices(MUON_BATCH_ELEMENTS)

    def step(self, lr: Tensor, clip_divisor: Tensor, earlier_updates: Tensor) -> None:
        config = self._config
        master = self.owned.master
        gradients = self.owned.owned_gradients
        decay = self.owned.weight_decay(config.weight_decay)
        flat = master, self.state["muon_momentum"], gradients
        for weights, momentum, direction in zip(*(tensor.split(MUON_BATCH_ELEMENTS) for tensor in flat), strict=True):
            _decay_and_look_ahead(weights, momentum, direction, lr, clip_divisor, decay, config.momentum)
        for runs, updates in self._matrices.map(orthogonalise, self._directions, config.muon_per_head):
            sizes = [span.stop - span.start for span, _ in runs]
            for (span, shape), part in zip(runs, updates.to(master.device).split(sizes) if sizes else (), strict=True):
                heads, head_rows, columns = shape
                rows = head_rows if config.muon_per_head else heads * head_rows
                master[span].addcmul_(part, lr, value=-_ADAMW_RMS * math.sqrt(max(rows, columns)))

    def _directions(self, runs: list[Run]) -> Tensor:
        gradients = self.owned.owned_gradients
        sizes = [span.stop - span.start for span, _ in runs]
        directions = gradients.new_empty(sum(sizes), dtype=self._dtype)
        if sizes:  # a rank may own none of a batch
            torch._foreach_copy_(directions.split(sizes), [gradients[span] for span, _ in runs])
        return directions.to(self._device)


@fusable()
def _decay_and_look_ahead(
    master: Tensor, momentum: Tensor, gradients: Tensor, lr: Tensor, clip_divisor: Tensor, decay: float, beta: float
) -> None:
    """Decays the weights, advances the momentum, and overwrites the gradients with Nesterov's directions."""
    master.mul_(1 - lr * decay)
    momentum.mul_(beta).add_(gradients.div_(clip_divisor))
    gradients.add_(momentum, alpha=beta)


def orthogonalise(matrices: Tensor) -> Tensor:
    """[M, R, C]. Newton-Schulz iteration, which brings every singular value near 1."""
    a, b, c = _COEFFICIENTS
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True, dtype=torch.float32)
    x = torch.div(matrices, norms.clamp(min=1e-7), out=torch.empty_like(matrices))
    # The smaller Gram matrix is the cheaper one. Transposing a tall matrix for that would cost copies.
    is_wide = x.shape[1] <= x.shape[2]
    for _ in range(MUON_ITERATIONS):
        gram = x @ x.mT if is_wide else x.mT @ x
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a) if is_wide else torch.baddbmm(x, x, polynomial, beta=a)
    return x
