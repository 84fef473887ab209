"""Which of our tensors make up each tensor of a folder. The names are those of the released Kimi Linear."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnres_train.model.config import ModelConfig

Shape = tuple[int, ...]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Entry:
    name: str
    shape: Shape
    parts: dict[str, Shape]  # by their names in a checkpoint; they are joined along the first axis
    groups: int = 1  # each part is cut into this many, and the pieces take turns

    @property
    def is_query(self) -> bool:
        return self.name.endswith("_res_proj.weight")

    @property
    def needs_float32(self) -> bool:
        """bf16 would lose the router bias's notches, and KDA takes exponentials of the other two."""
        return self.name.endswith(("e_score_correction_bias", "A_log", "dt_bias"))

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0].view(self.shape)
        return torch.cat([part.view(self.groups, -1) for part in parts], dim=1).view(self.shape)

    def split(self, whole: Tensor) -> dict[str, Tensor]:
        sizes = [torch.Size(shape).numel() // self.groups for shape in self.parts.values()]
        pieces = whole.reshape(self.groups, -1).split_with_sizes(sizes, dim=1)
        return {name: piece.reshape(shape) for (name, shape), piece in zip(self.parts.items(), pieces, strict=True)}


def entries(model: ModelConfig, with_depth: bool, with_head: bool) -> list[Entry]:
    """In the model's order. The head of a tied model is a copy of the embedding."""
    table = (model.vocab_size, model.hidden)
    found = [Entry(EMBEDDING, table, {"weight/embedding": table})]
    for sublayer in range(model.sublayers):
        layer, ours, kind = f"model.layers.{sublayer // 2}", model.read_name(sublayer), model.kind(sublayer)
        norm, read = ("post_attention_layernorm", "mlp") if sublayer % 2 else ("input_layernorm", "self_attention")
        found += _read(model, f"{layer}.{norm}", f"{layer}.{read}" if with_depth else None, ours)
        module, tensors = _SUBLAYERS[kind]
        found += tensors(model, f"{layer}.{module}", ours)
    found += _read(model, "model.norm", "model.output_attn" if with_depth else None, "output")
    if with_head:
        found.append(Entry(HEAD, table, {"weight/embedding" if model.tie_embeddings else "weight/head": table}))
    return found


def _weights(theirs: str, ours: str, table: dict[str, tuple[str, Shape]]) -> Iterator[Entry]:
    for module, (name, shape) in table.items():
        yield Entry(f"{theirs}.{module}.weight", shape, {f"weight/{ours}.{name}": shape})


def _read(model: ModelConfig, norm: str, read: str | None, ours: str) -> Iterator[Entry]:
    vector = (model.hidden,)
    yield Entry(f"{norm}.weight", vector, {f"weight/{ours}.norm": vector})
    if read:
        yield Entry(f"{read}_res_proj.weight", (1, *vector), {f"weight/{ours}.depth_query": vector})
        yield Entry(f"{read}_res_norm.weight", vector, {f"weight/{ours}.depth_key_norm": vector})


def _gqa(model: ModelConfig, theirs: str, ours: str) -> Iterator[Entry]:
    hidden, width = model.hidden, model.head_dim
    heads = {"q": model.heads, "k": model.key_heads, "v": model.key_heads}
    yield from _weights(theirs, ours, {f"{x}_proj": (x, (count * width, hidden)) for x, count in heads.items()})
    yield from _weights(theirs, ours, {"o_proj": ("out", (hidden, model.heads * width))})
    if model.qk_norm:
        yield from _weights(theirs, ours, {f"{x}_norm": (f"{x}_norm", (width,)) for x in "qk"})


def _mla(model: ModelConfig, theirs: str, ours: str) -> Iterator[Entry]:
    hidden, channels = model.hidden, model.heads * model.head_dim
    rank, shared = model.mla.kv_rank, model.mla.shared_key_dim
    table: dict[str, tuple[str, Shape]] = {
        "q_proj": ("q", (channels + model.heads * shared, hidden)),
        "kv_a_layernorm": ("kv_norm", (rank,)),
        "o_proj": ("out", (hidden, channels)),
    }
    yield from _weights(theirs, ours, table)
    yield Entry(
        f"{theirs}.kv_a_proj_with_mqa.weight",
        (rank + shared, hidden),
        {f"weight/{ours}.kv_down": (rank, hidden), f"weight/{ours}.k_shared": (shared, hidden)},
    )
    yield Entry(
        f"{theirs}.kv_b_proj.weight",
        (2 * channels, rank),
        {f"weight/{ours}.{x}_up": (channels, rank) for x in "kv"},
        groups=model.heads,
    )


def _kda(model: ModelConfig, theirs: str, ours: str) -> Iterator[Entry]:
    hidden, heads, width, taps = model.hidden, model.heads, model.head_dim, model.kda.conv_size
    channels = heads * width
    table: dict[str, tuple[str, Shape]] = {
        **{f"{x}_proj": (x, (channels, hidden)) for x in "qkv"},
        "b_proj": ("beta", (heads, hidden)),
        "f_a_proj": ("decay_down", (width, hidden)),
        "f_b_proj": ("decay_up", (channels, width)),
        "g_a_proj": ("gate_down", (width, hidden)),
        "g_b_proj": ("gate_up", (channels, width)),
        "o_norm": ("out_norm", (width,)),
        "o_proj": ("out", (hidden, channels)),
    }
    yield from _weights(theirs, ours, table)
    for x in "qkv":
        yield Entry(f"{theirs}.{x}_conv1d.weight", (channels, 1, taps), {f"weight/{ours}.{x}_conv": (channels, taps)})
    yield Entry(f"{theirs}.dt_bias", (channels,), {f"weight/{ours}.decay_bias": (channels,)})
    yield Entry(f"{theirs}.A_log", (1, 1, heads, 1), {f"weight/{ours}.decay_log_rate": (heads,)})


def _swiglu(
    hidden: int, width: int, theirs: str, ours: str, modules: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
) -> Iterator[Entry]:
    tensors = [("gate", (width, hidden)), ("up", (width, hidden)), ("down", (hidden, width))]
    return _weights(theirs, ours, dict(zip(modules, tensors, strict=True)))


def _dense(model: ModelConfig, theirs: str, ours: str) -> Iterator[Entry]:
    return _swiglu(model.hidden, model.mlp_hidden, theirs, ours)


def _moe(model: ModelConfig, theirs: str, ours: str) -> Iterator[Entry]:
    hidden, experts, width = model.hidden, model.moe.experts, model.moe.expert_hidden
    yield from _weights(theirs, ours, {"gate": ("router", (experts, hidden))})
    yield Entry(f"{theirs}.gate.e_score_correction_bias", (experts,), {f"buffer/{ours}.router_bias": (experts,)})
    for expert in range(experts):
        yield from _swiglu(hidden, width, f"{theirs}.experts.{expert}", f"{ours}.experts.{expert}", ("w1", "w3", "w2"))
    if model.moe.shared_experts:
        yield from _swiglu(hidden, model.moe.shared_experts * width, f"{theirs}.shared_experts", f"{ours}.shared")


_SUBLAYERS = {
    "gqa": ("self_attn", _gqa),
    "mla": ("self_attn", _mla),
    "kda": ("self_attn", _kda),
    "dense": ("mlp", _dense),
    "moe": ("block_sparse_moe", _moe),
}
