"""The keys of the `model` section that all kinds of sublayer share."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from attnres_parallel.runtime.errors import require
from attnres_train.config.traits import Affects, MayChange
from attnres_train.config.typed import Count, NonNegative, Positive, Range, Width
from attnres_train.model.rope import Rope, RopeScaling

Recompute = Literal["none", "selective", "full"]
Fp8 = Literal["delayed", "current", "block"]
Family = Literal["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "kimi_linear", "attnres"]
MOST_LAYERS = 512
FEWEST_CHUNK_LOGITS = 2**22  # smaller chunks would save no memory worth their launches


class SiTU(NamedTuple):
    """The values at which SiTU-GLU's two factors level off."""

    beta: float
    linear_beta: float | None


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The model's sizes. `ModelConfig` adds a section for each kind of sublayer that has options."""

    source: Annotated[str | None, Affects.NOTHING, MayChange.ON_RESUME] = None
    """With `model=auto`, the [Hugging Face name or folder](open-models.md) whose architecture to take; by default
    `checkpoint.init_from`."""
    family: Annotated[Family | None, Affects.NOTHING, MayChange.ON_RESUME] = None
    """The architecture of transformers that `export` tries first for a PreNorm model. `model=auto` sets it."""
    layers: Annotated[int, Range(1, MOST_LAYERS)]
    """The number of layers. Each is two sublayers: attention, then an MLP or MoE."""
    hidden: Width
    """The width of the residual path: a multiple of 8 if there are experts."""
    vocab_size: Annotated[int, Range(1, 2**24)]
    """The rows of the embedding and the head: more than the largest token id."""
    heads: Annotated[int, Range(1, 4096)]
    """The number of query heads, in every kind of attention."""
    head_dim: Annotated[int, Range(1, 4096)]
    """The width of one attention head. Times `heads`, it need not equal `hidden`."""
    mlp_hidden: Width
    """The inner width of a dense MLP."""
    activation: Literal["swiglu", "situ"] = "swiglu"
    """The [activation](model.md#the-decoder) of dense MLPs and all experts. `situ` is Kimi K3's bounded SiTU-GLU."""
    situ_beta: Positive = 4.0
    """The bound of SiTU-GLU's gate."""
    situ_linear_beta: Positive | None = 25.0
    """The bound of its linear factor; null leaves that unbounded."""
    attention: tuple[str, ...] = ("gqa",)
    """The [kinds of attention](model.md), repeated over the layers: `gqa`, `kda`, `mla` or `swa`."""
    last_attention: str | None = None
    """The last layer's kind of attention, whatever `attention` would give it."""
    kv_heads: Count | None = None
    """The number of key and value heads in `gqa` and `swa`; by default as many as `heads`."""
    qk_norm: bool = False
    """Apply RMSNorm to each head's queries and keys in `gqa` and `swa`."""
    rope_base: Annotated[Positive, MayChange.IN_STAGE] = 10000.0
    """The base (theta) of the rotary position embedding."""
    rope_scaling: Annotated[RopeScaling, MayChange.IN_STAGE]
    qkv_bias: bool = False
    """Add a bias to the queries, keys and values in `gqa` and `swa`."""
    out_bias: bool = False
    """Add a bias to the output of `gqa` and `swa`."""
    tie_embeddings: bool = False
    """Use the embedding matrix as the output head too."""
    norm_eps: Positive = 1e-5
    """The epsilon of every RMSNorm but MLA's latent one."""
    init_std: Annotated[Positive, Affects.TRAINING, MayChange.IN_NEW_RUN] = 0.02
    """The standard deviation of every matrix's initial values."""
    z_loss: Annotated[NonNegative, Affects.TRAINING, MayChange.ANY_TIME] = 0.0
    """The weight of the head's [z-loss](recipes.md#z-loss); 0 is off, and 1e-4 is usual."""
    mtp_layers: Annotated[int, Range(0, 8), MayChange.IN_NEW_RUN] = 0
    """The number of further tokens that [multi-token prediction](recipes.md#multi-token-prediction) trains on; 0 is
    off."""
    mtp_weight: Annotated[NonNegative, Affects.TRAINING, MayChange.ANY_TIME] = 0.3
    """The weight of the mean of those further losses."""
    backend: Annotated[Literal["torch", "te"], Affects.NOTHING, MayChange.ON_RESUME] = "torch"
    """Where GEMMs and attention come from: torch, or [Transformer Engine](performance.md#transformer-engine)."""
    fp8: Annotated[Fp8 | None, Affects.TRAINING, MayChange.ON_RESUME] = None
    """Run GEMMs in [FP8](performance.md#fp8), with this kind of scaling. All but `current` need `backend=te`."""

    @property
    def sublayers(self) -> int:
        return 2 * self.layers

    @property
    def rope(self) -> Rope:
        return Rope(self.rope_base, self.rope_scaling)

    @property
    def situ(self) -> SiTU | None:
        """None stands for SwiGLU."""
        return SiTU(self.situ_beta, self.situ_linear_beta) if self.activation == "situ" else None

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def channels(self) -> int:
        """The width of all heads' outputs together."""
        return self.heads * self.head_dim

    def lanes(self, tp: int, cp: int) -> int:
        """The context-parallel ranks that share each head."""
        return cp // math.gcd(self.heads // tp, cp)


def loss_chunk(model: Architecture) -> int:
    """Returns the number of tokens whose logits the chunked loss holds at once.

    Each chunk reads and writes the head's whole float32 gradient. With as many tokens as the model is wide, its
    logits take about as much memory as that gradient, and its arithmetic hides the traffic.
    """
    tokens = max(model.hidden, FEWEST_CHUNK_LOGITS // model.vocab_size)
    return 1 << (tokens - 1).bit_length()


def require_multiple(key: str, value: int, of: str, divisor: int) -> None:
    require(
        value % divisor == 0,
        f"model.{key}={value} must be a multiple of {of}. The next such value is {value + -value % divisor}.",
    )
