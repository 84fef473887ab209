"""The `model` section of the configuration."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from attnres_parallel.errors import require
from attnres_parallel.layout import ParallelConfig
from attnres_train.config.typed import Count, Natural, NonNegative, Positive, Range

Recompute = Literal["none", "selective", "full"]
AttentionKind = Literal["gqa", "mla", "kda"]
Fp8 = Literal["delayed", "current", "block"]

FP8_ALIGNMENT = 16  # of every side of an FP8 product
_ROW_ALIGNMENT = 8  # grouped matrix products need rows of whole 16-byte words, in bf16 too


@dataclass(frozen=True)
class MoEConfig:
    experts: Annotated[int, Range(0, 2**15)] = 0  # tokens are sorted by 16-bit keys
    """Routed experts; 0 makes every layer dense."""
    top_k: Count = 2
    """Routed experts for each token."""
    expert_hidden: Count = 64
    """One expert's width, a multiple of 8."""
    shared_experts: Natural = 1
    """Experts that every token takes."""
    dense_layers: Natural = 1
    """Leading layers without experts."""
    route_scale: Positive = 1.0
    """What a token's expert weights sum to."""
    bias_rate: NonNegative = 1e-3
    """Step of the balancing bias; 0 is off."""
    balance_weight: NonNegative = 1e-4
    """Of the sequence-wise balance loss; 0 is off."""


@dataclass(frozen=True)
class MLAConfig:
    kv_rank: Count = 512
    """Width of the latent."""
    shared_key_dim: Count = 64
    """Width of the key part that all heads share."""
    rope: bool = False
    """Rotary positions on that part."""


@dataclass(frozen=True)
class KDAConfig:
    conv_size: Count = 4
    """Taps of KDA's short convolution."""


@dataclass(frozen=True)
class ModelConfig:
    layers: Count
    """Each is two sublayers: attention, then an MLP or MoE."""
    hidden: Count
    """The width of the residual path: a multiple of 8 if there are experts."""
    vocab_size: Count
    """Above the largest token id."""
    heads: Count
    """For every kind of attention."""
    head_dim: Count
    """Times `heads`, it need not equal `hidden`."""
    mlp_hidden: Count
    """Width of a dense MLP."""
    moe: MoEConfig
    mla: MLAConfig
    kda: KDAConfig
    attention: tuple[AttentionKind, ...] = ("gqa",)
    """The kinds of attention, repeated over the layers."""
    last_attention: AttentionKind | None = None
    """The last layer's kind, whatever the pattern."""
    kv_heads: Count | None = None
    """GQA's key heads; by default as many as heads."""
    qk_norm: bool = False
    """RMSNorm on GQA's queries and keys."""
    rope_base: Positive = 10000.0
    """Of the rotary positions."""
    tie_embeddings: bool = False
    """The head is the embedding."""
    norm_eps: Positive = 1e-5
    """Of every RMSNorm but MLA's latent one."""
    init_std: Positive = 0.02
    """Of every matrix."""
    backend: Literal["torch", "te"] = "torch"
    """Where products and attention come from; see [Transformer Engine](transformer-engine.md)."""
    fp8: Fp8 | None = None
    """Multiply in [FP8](fp8.md), with this kind of scaling. All but `current` need `te`."""

    def __post_init__(self) -> None:
        require(self.attention, "model.attention=[] names no kind of attention. Set it to [gqa], say.")
        require(
            self.backend == "te" or self.fp8 in (None, "current"),
            f"model.fp8={self.fp8} needs model.backend=te. Set that too, or model.fp8=current.",
        )
        if "gqa" in self.kinds:
            _require_multiple("model.heads", self.heads, f"model.kv_heads={self.kv_heads}", self.key_heads)
            _require_multiple("model.head_dim", self.head_dim, "2, for rotary positions", 2)
        if "mla" in self.kinds and self.mla.rope:
            _require_multiple("model.mla.shared_key_dim", self.mla.shared_key_dim, "2, for rotary positions", 2)
        if self.moe.experts:
            require(
                self.moe.top_k <= self.moe.experts,
                f"model.moe.top_k={self.moe.top_k} cannot exceed model.moe.experts={self.moe.experts}. Lower it.",
            )
            reason = f"{_ROW_ALIGNMENT}, for the experts' grouped products"
            _require_multiple("model.hidden", self.hidden, reason, _ROW_ALIGNMENT)
            _require_multiple("model.moe.expert_hidden", self.moe.expert_hidden, reason, _ROW_ALIGNMENT)

    @property
    def sublayers(self) -> int:
        return 2 * self.layers

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def kinds(self) -> set[str]:
        return {self.kind(sublayer) for sublayer in range(self.sublayers)}

    def kind(self, sublayer: int) -> AttentionKind | Literal["dense", "moe"]:
        if sublayer == self.sublayers - 2 and self.last_attention:
            return self.last_attention
        if sublayer % 2 == 0:
            return self.attention[sublayer // 2 % len(self.attention)]
        return "moe" if self.moe.experts and sublayer // 2 >= self.moe.dense_layers else "dense"

    def read_name(self, read: int) -> str:
        """The prefix of the global names of a sublayer's tensors, or of the output's."""
        if read == self.sublayers:
            return "output"
        return f"layers.{read // 2}.{'mlp' if read % 2 else 'attention'}"

    def lanes(self, tp: int, cp: int) -> int:
        """The context-parallel ranks that share each head."""
        return cp // math.gcd(self.heads // tp, cp)

    def check_sharding(self, parallel: ParallelConfig) -> None:
        tp, cp, ep = parallel.tp, parallel.cp, parallel.ep
        for key in ("mlp_hidden", "vocab_size", *(["kv_heads"] if self.kv_heads and "gqa" in self.kinds else [])):
            _require_multiple(f"model.{key}", getattr(self, key), f"parallel.tp={tp}", tp)
        _require_multiple("model.heads", self.heads, f"parallel.tp={tp}", tp)
        lanes = self.lanes(tp, cp)
        sharing = f"the {lanes} ranks that share a head under parallel.tp={tp} x parallel.cp={cp}"
        if "kda" in self.kinds:
            _require_multiple("model.head_dim", self.head_dim, sharing, lanes)
        require(
            lanes == 1 or self.backend == "torch" or not {"gqa", "mla"} & self.kinds,
            f"model.backend=te cannot divide attention among {sharing}. Lower parallel.cp, or set model.backend=torch.",
        )
        require(
            ep == 1 or self.moe.experts,
            f"parallel.ep={ep} spreads experts, but model.moe.experts=0. Set parallel.ep=1.",
        )
        _require_multiple("model.moe.experts", self.moe.experts, f"parallel.ep={ep}", ep)
        for key, (value, ranks) in self._matrix_sides(tp).items() if self.fp8 else ():
            reason = f"{FP8_ALIGNMENT}{f' x parallel.tp={tp}' if ranks > 1 else ''}, for model.fp8={self.fp8}"
            _require_multiple(f"model.{key}", value, reason, FP8_ALIGNMENT * ranks)

    def _matrix_sides(self, tp: int) -> dict[str, tuple[int, int]]:
        """The keys that the matrices' sizes are multiples of: each one's value, and the ranks that split it."""
        by_kind = {
            "dense": {"mlp_hidden": (self.mlp_hidden, tp)},
            "moe": {"moe.expert_hidden": (self.moe.expert_hidden, 1)},
            "mla": {"mla.kv_rank": (self.mla.kv_rank, 1), "mla.shared_key_dim": (self.mla.shared_key_dim, 1)},
        }
        sides = {"hidden": (self.hidden, 1), "head_dim": (self.head_dim, 1)}
        return sides | {key: side for kind in sorted(self.kinds) for key, side in by_kind.get(kind, {}).items()}


def _require_multiple(key: str, value: int, of: str, divisor: int) -> None:
    require(
        value % divisor == 0,
        f"{key}={value} must be a multiple of {of}. The next such value is {value + -value % divisor}.",
    )
