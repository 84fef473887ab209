"""`model.backend=te`: Transformer Engine's GEMMs and attention, on our parameters.

Its layers, and megatron-core's wrappers of them, own their weights and keep FP8 scales in global state that moves
with every pass. So we call what those layers call. Sharding, recomputation and the weight pass then stay as they are.
"""

import os
from functools import cache

import transformer_engine.pytorch as te
from torch import Tensor

from attnres_parallel.params.sharding import ParameterStore, Shard
from attnres_parallel.roles import Role
from attnres_train.kernels.documents import Documents
from attnres_train.model.architecture import Fp8
from attnres_train.model.backend.delayed import DelayedScales
from attnres_train.model.backend.plain import Backend
from attnres_train.model.backend.te_gemms import Fp8Gemm, TEGemm


class TransformerEngine(Backend):
    """Gives each weight a GEMM of Transformer Engine's, in bf16 or FP8."""

    def __init__(self, fp8: Fp8 | None, overlaps: bool) -> None:
        super().__init__(overlaps=overlaps)
        self._fp8 = fp8
        self._scales: DelayedScales | None = None
        os.environ["NVTE_UNFUSED_ATTN"] = "0"  # or it would fall back to the whole score matrix without a word

    def attend(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents | None) -> Tensor:
        positions, sequences, heads, width = q.shape
        attention = _attention(heads, k.shape[2], width, v.shape[3])
        if documents is None:
            mixed = attention(q.contiguous(), k.contiguous(), v.contiguous())
        else:
            longest = int(documents.host_bounds.diff().max())
            q, k, v = (tensor.transpose(0, 1).flatten(0, 1).contiguous() for tensor in (q, k, v))
            packed = attention(
                q, k, v, qkv_format="thd", attn_mask_type="padding_causal", cu_seqlens_q=documents.bounds,
                cu_seqlens_kv=documents.bounds, max_seqlen_q=longest, max_seqlen_kv=longest,
            )  # fmt: skip
            mixed = packed.view(sequences, positions, -1).transpose(0, 1)
        return mixed.unflatten(2, (heads, -1))

    def adopt(self, store: ParameterStore) -> None:
        weights = [declared for declared in store.declared if declared.role in (Role.MATRIX, Role.TABLE)]
        self._gemms.update({declared.parameter: TEGemm() for declared in weights})
        if not self._fp8:
            return
        narrow = [declared for declared in weights if declared.allows_fp8]
        if self._fp8 == "delayed" and narrow:
            self._scales = DelayedScales([declared.parts[0].name for declared in narrow], store.groups)
        for index, declared in enumerate(narrow):
            self._gemms[declared.parameter] = Fp8Gemm(self._fp8, self._scales, index)

    def begin_passes(self) -> None:
        if self._scales:
            self._scales.begin_passes()
        for gemm in self._gemms.values():
            if isinstance(gemm, Fp8Gemm):
                gemm.forget_weights()

    def update(self) -> None:
        if self._scales:
            self._scales.update()

    def shards(self) -> list[Shard]:
        return self._scales.shards() if self._scales else []


def why_no_fp8(fp8: Fp8 | None) -> str | None:
    if fp8 is None:
        return None
    if fp8 == "block":
        is_available, reason = te.is_fp8_block_scaling_available(return_reason=True)
    else:
        is_available, reason = te.is_fp8_available(return_reason=True)
    return None if is_available else str(reason)


@cache
def _attention(heads: int, key_heads: int, key_width: int, value_width: int) -> te.DotProductAttention:
    """It has no weights, so all layers share one."""
    return te.DotProductAttention(
        heads, (key_width, value_width), num_gqa_groups=key_heads, qkv_format="sbhd", attn_mask_type="causal"
    )
