"""What the engines' classes for Kimi Linear and Kimi K3 have in common."""

import math
from collections.abc import Iterator

from attnres_train.huggingface.settings import block_size
from attnres_train.model.config import ModelConfig
from attnres_train.serving.route import Obstacle, Served, needs, replacing_attention

LATENT_EPS = 1e-6  # of MLA's norms in training
# SiTU with this beta is SwiGLU, within 1e-4 for activations up to 100.
SWIGLU_BETA = 2.0**14


def kimi_obstacles(served: Served) -> Iterator[Obstacle]:
    """These classes have KDA, MLA without positions, and blocks of whole layers."""
    model, residual = served.model, served.residual
    yield from replacing_attention(model, "its Kimi class has no GQA", {"gqa": "mla", "swa": "mla"})
    if "mla" in model.kinds:
        yield from needs(served, "its Kimi class has no rotary positions", {"model.mla.rope": False})
    if size := block_size(residual):
        whole = {"residual.name": "block", "residual.block_size": size + 1} if size % 2 else {}
        yield from needs(served, "its Kimi class has no blocks that end inside a layer", whole)
        if residual.like_sum:
            yield Obstacle("its Kimi class has one epsilon for all pre-norms", {"residual.like_sum": False})


def without_k3_parts(served: Served, reason: str) -> Iterator[Obstacle]:
    """For code that has none of what Kimi K3 adds to MLPs, experts and MLA."""
    kinds = served.model.kinds
    wanted: dict[str, object] = {"model.activation": "swiglu"}
    wanted |= {"model.moe.latent_dim": None} if "moe" in kinds else {}
    wanted |= {"model.mla.output_gate": False} if "mla" in kinds else {}
    return needs(served, f"{reason} has no SiTU-GLU, latent experts or gated MLA", wanted)


def needs_mla(model: ModelConfig) -> Iterator[Obstacle]:
    if model.kinds.isdisjoint({"mla", "gqa", "swa"}):
        yield Obstacle("it needs a layer with softmax attention", {"model.last_attention": "mla"})


def gpu_kernel_obstacles(served: Served) -> Iterator[Obstacle]:
    """vLLM's and SGLang's kernels for these classes are written for the released models."""
    model = served.model
    yield from needs_mla(model)
    if "mla" in model.kinds:
        sizes = {"model.head_dim": 128, "model.mla.kv_rank": 512, "model.mla.shared_key_dim": 64}
        yield from needs(served, "its kernels for Kimi's MLA take only the released sizes", sizes)
    if "kda" in model.kinds:
        yield from needs(served, "its Kimi class has a fixed epsilon in KDA's output norm", {"model.norm_eps": 1e-5})
        yield from needs(served, "its kernels for KDA convolve four positions", {"model.kda.conv_size": 4})
    if "moe" in model.kinds:
        router = {"model.moe.score": "sigmoid", "model.moe.renormalise": True}
        yield from needs(served, "its Kimi class has a renormalised sigmoid router", router)


def latent_factors(model: ModelConfig) -> dict[str, float]:
    """For code that uses `rms_norm_eps` in MLA's norms: RMSNorm(c x) with c² times the epsilon is RMSNorm(x)."""
    return dict.fromkeys(["kv_down", "q_down"], math.sqrt(model.norm_eps / LATENT_EPS))
