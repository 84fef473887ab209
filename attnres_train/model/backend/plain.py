"""`model.backend=torch`, and all that the model and the engine know of any back end."""

from torch import Tensor

from attnres_parallel.ops.linear import Gemm, Linear
from attnres_parallel.params.sharding import ParameterStore, Shard
from attnres_train.kernels import attention
from attnres_train.kernels.documents import Documents
from attnres_train.kernels.fast_paths import FastPaths
from attnres_train.model.backend.fused_wgrad import AccumulatingGemm


class Backend:
    """Supplies the GEMMs and softmax attention, by default on torch's kernels."""

    def __init__(self, fast_paths: FastPaths = frozenset(), overlaps: bool = False) -> None:
        self._gemms: dict[Tensor, Gemm] = {}
        self.linear = Linear(self._gemms, AccumulatingGemm() if "fused_wgrad" in fast_paths else Gemm(), overlaps)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents | None) -> Tensor:
        return attention.attend(q, k, v, documents)

    def adopt(self, store: ParameterStore) -> None:
        """Gives each weight its GEMM, once all are declared."""

    def begin_passes(self) -> None:
        """Call it ahead of a batch. The weights or the state may have changed since the last."""

    def update(self) -> None:
        """All ranks call this together, for a step that is applied."""

    def shards(self) -> list[Shard]:
        """Returns its state for checkpoints, which all ranks of a stage hold alike."""
        return []
