"""The tensors of a Megatron checkpoint, under the names of a Hugging Face folder."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from attnres_parallel.runtime.errors import InputError, require
from attnres_train.huggingface.megatron.checkpoint import MegatronCheckpoint
from attnres_train.huggingface.megatron.family import EMBEDDING_KEY
from attnres_train.huggingface.names import EMBEDDING, HEAD, Entry, in_family
from attnres_train.megatron.keys import DEPTH_PREFIX, PLAIN_KEY, settings_in
from attnres_train.model.config import ModelConfig

# Within a layer. Where a norm is fused into the next matrix, it has the second name.
_KEYS = {
    "input_layernorm.weight": ("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"),
    "post_attention_layernorm.weight": ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"),
    "self_attn.o_proj.weight": ("self_attention.linear_proj.weight",),
    "self_attn.q_norm.weight": ("self_attention.q_layernorm.weight",),
    "self_attn.k_norm.weight": ("self_attention.k_layernorm.weight",),
    "mlp.gate.weight": ("mlp.router.weight",),
    "mlp.gate.e_score_correction_bias": ("mlp.router.expert_bias",),
}
_DEPTH = re.compile(r"model\.(?:layers\.(\d+)\.(self_attention|mlp)|output_attn)_res_(proj|norm)\.weight")
_QKV = re.compile(r"self_attn\.([qkv])_proj\.(weight|bias)")
_MLP = re.compile(r"mlp\.(shared_experts\.|experts\.(\d+)\.|)(gate|up|down)_proj\.weight")


class _Source(NamedTuple):
    """A stored tensor, the layer and the expert within it, and the rows of that."""

    key: str
    position: tuple[int, ...] = ()
    rows: Callable[[Tensor], Tensor] = Tensor.contiguous


class MegatronTensors:
    """It has the methods of `StoredTensors`."""

    has_vision = False

    def __init__(self, folder: Path, model: ModelConfig) -> None:
        self.folder = folder
        self._model = model
        self._checkpoint = MegatronCheckpoint(folder)
        self._shapes = self._checkpoint.shapes
        self._settings = settings_in(self._shapes)
        self.has_predictors = any(key.startswith("mtp.") for key in self._shapes)

    def __contains__(self, name: str) -> bool:
        return self._source(name).key in self._shapes

    def file_of(self, name: str) -> str:
        return self._source(name).key

    def check(self, entries: Sequence[Entry]) -> None:
        """Requires that the checkpoint has exactly these. A router may lack its bias."""
        unused = {key for key in self._shapes if not key.startswith("mtp.")}
        for entry in entries:
            key, position, rows = self._source(entry.name)
            if key in self._shapes:
                unused.discard(key)
                size = rows(torch.empty(self._shapes[key][len(position) :], device="meta")).numel()
                require(size == torch.Size(entry.shape).numel(), f"{key} in {self.folder} does not fit its arguments.")
            elif not entry.is_router_bias:
                raise InputError(f"{self.folder} lacks {key}, which its arguments call for. Name another checkpoint.")
        require(not unused, f"{self.folder} holds {min(unused, default='')}, for which our model has no place.")

    def read(self, name: str) -> tuple[Tensor, dict[str, str]]:
        key, position, rows = self._source(name)
        if key not in self._shapes:
            return torch.zeros(self._model.moe.experts), {}
        return rows(self._checkpoint.read(key, position)), {}

    def _source(self, name: str) -> _Source:
        name = in_family(name)
        if depth := _DEPTH.fullmatch(name):
            read = 2 * int(depth[1]) + (depth[2] == "mlp") if depth[1] else self._model.sublayers
            return _Source(f"{DEPTH_PREFIX}{'query' if depth[3] == 'proj' else 'key_gain'}_{read}")
        outer = {
            EMBEDDING: EMBEDDING_KEY,
            HEAD: "output_layer.weight",
            "model.norm.weight": self._settings.key if self._settings else PLAIN_KEY,
        }
        if name in outer:
            return _Source(outer[name])
        _, _, number, inner = name.split(".", 3)
        layer = int(number)
        if qkv := _QKV.fullmatch(inner):
            source = self._in_layer(layer, f"self_attention.linear_qkv.{qkv[2]}")
            return source._replace(rows=lambda fused: self._heads(fused, "qkv".index(qkv[1])))
        if mlp := _MLP.fullmatch(inner):
            owner = "experts.experts." if mlp[2] else mlp[1]
            source = self._in_layer(layer, f"mlp.{owner}linear_fc{2 if mlp[3] == 'down' else 1}.weight")
            source = source._replace(position=(*source.position, int(mlp[2]))) if mlp[2] else source
            return source if mlp[3] == "down" else source._replace(rows=lambda fused: fused.chunk(2)[mlp[3] == "up"])
        return self._in_layer(layer, *_KEYS[inner])

    def _in_layer(self, layer: int, *names: str) -> _Source:
        """Layers that are all alike are stacked in one tensor."""
        sources = [
            source
            for name in names
            for source in (_Source(f"decoder.layers.{layer}.{name}"), _Source(f"decoder.layers.{name}", (layer,)))
        ]
        return next((source for source in sources if source.key in self._shapes), sources[0])

    def _heads(self, fused: Tensor, part: int) -> Tensor:
        """Each key head's rows follow those of its query heads, and its value head's follow them."""
        model = self._model
        sizes = [model.heads // model.key_heads * model.head_dim, model.head_dim, model.head_dim]
        return fused.unflatten(0, (model.key_heads, -1)).split_with_sizes(sizes, 1)[part].flatten(0, 1)
