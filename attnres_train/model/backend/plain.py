"""`model.backend=torch`, and all that the model and the engine know of any back end."""

from torch import Tensor

from attnres_parallel.ops.linear import Gemm, Linear
from attnres_parallel.params.sharding import ParameterStore, Shard, ShardedParameter
from attnres_parallel.roles import Role
from attnres_train.kernels import attention
from attnres_train.kernels.documents import Documents
from attnres_train.kernels.fast_paths import FastPaths
from attnres_train.model.backend.fused_wgrad import AccumulatingGemm


class Backend:
    """Supplies the GEMMs and softmax attention, by default on torch's kernels."""

    def __init__(self, fast_paths: FastPaths = frozenset()) -> None:
        self._gemms: dict[Tensor, Gemm] = {}
        self.linear = Linear(self._gemms, AccumulatingGemm() if "fused_wgrad" in fast_paths else Gemm())

    def attend(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents | None) -> Tensor:
        return attention.attend(q, k, v, documents)

    def adopt(self, store: ParameterStore) -> None:
        """Once the model is built."""

    def begin_passes(self) -> None:
        """Ahead of a batch. The weights or the state may have changed since the last."""

    def update(self) -> None:
        """All ranks call this together, for a step that is applied."""

    def shards(self) -> list[Shard]:
        """State for checkpoints, which all ranks of a stage hold alike."""
        return []


def takes_fp8(declared: ShardedParameter) -> bool:
    """The head and the router are tables. The residual scheme's matrices and KDA's few betas keep bf16 too."""
    is_excepted = declared.parts[0].name.endswith((".beta", "_projection", "highway_gate"))
    return declared.role is Role.MATRIX and not is_excepted
