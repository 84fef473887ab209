"""Which of our tensors make up each tensor of a folder. The names are those of the released Kimi Linear."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attnres_train.model.config import ModelConfig
from attnres_train.model.shapes import Exported, Shape
from attnres_train.model.spec import SublayerSpec

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_RENAMED = {
    ".block_sparse_moe.": ".mlp.",
    ".forget_gate.": ".",
    ".w1.": ".gate_proj.",
    ".w3.": ".up_proj.",
    ".w2.": ".down_proj.",
}


@dataclass(frozen=True)
class Entry:
    """One tensor of a folder."""

    name: str
    shape: Shape
    parts: dict[str, Shape]  # by their names in a checkpoint; they are joined along the first axis
    groups: int = 1  # each part is cut into this many, and the pieces take turns
    needs_float32: bool = False

    @property
    def is_query(self) -> bool:
        return self.name.endswith("_res_proj.weight")

    @property
    def is_router_bias(self) -> bool:
        return self.name.endswith(".e_score_correction_bias")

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
        layer = f"model.layers.{sublayer // 2}"
        ours = model.read_name(sublayer)
        norm, read = ("post_attention_layernorm", "mlp") if sublayer % 2 else ("input_layernorm", "self_attention")
        found += _read(model, f"{layer}.{norm}", f"{layer}.{read}" if with_depth else None, ours)
        found += _sublayer(model.spec(sublayer), layer, ours)
    found += _read(model, "model.norm", "model.output_attn" if with_depth else None, "output")
    if with_head:
        found.append(Entry(HEAD, table, {"weight/embedding" if model.tie_embeddings else "weight/head": table}))
    return found


def in_family(name: str) -> str:
    """The name that the other families have for a tensor. `save_pretrained` may write it for Kimi Linear too."""
    for kimi, usual in _RENAMED.items():
        name = name.replace(kimi, usual)
    return name


def _read(model: ModelConfig, norm: str, read: str | None, ours: str) -> Iterator[Entry]:
    vector = (model.hidden,)
    yield Entry(f"{norm}.weight", vector, {f"weight/{ours}.norm": vector})
    if read:
        yield Entry(f"{read}_res_proj.weight", (1, *vector), {f"weight/{ours}.depth_query": vector})
        yield Entry(f"{read}_res_norm.weight", vector, {f"weight/{ours}.depth_key_norm": vector})


def _sublayer(spec: SublayerSpec, layer: str, ours: str) -> Iterator[Entry]:
    stored = {name: (f"buffer/{ours}.{name}", shape) for name, shape in spec.buffers().items()}
    for parameter in spec.parameters().values():
        for owner in [f"experts.{expert}." for expert in range(parameter.experts)] or [""]:
            stored |= {
                owner + name: (f"weight/{ours}.{owner}{name}", shape) for name, shape in parameter.shapes.items()
            }
    for name, made_of in spec.export_names().items():
        exported = Exported((made_of,)) if isinstance(made_of, str) else made_of
        parts = dict(stored[part] for part in exported.parts)
        shapes = list(parts.values())
        shape = exported.view or (sum(shape[0] for shape in shapes), *shapes[0][1:])
        yield Entry(f"{layer}.{spec.export_module}.{name}", shape, parts, exported.groups, exported.needs_float32)
