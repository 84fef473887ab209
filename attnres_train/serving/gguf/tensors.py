"""From the tensors of a Hugging Face folder to those of a GGUF file. Shapes are in torch's order."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attnres_train.huggingface.names import EMBEDDING, HEAD, Entry
from attnres_train.huggingface.weights import Weights
from attnres_train.model.shapes import Shape
from attnres_train.serving.engines.llama_cpp import Architecture
from attnres_train.serving.route import Served

_PROJECTIONS = {"gate": "w1", "up": "w3", "down": "w2"}
# The tensors that need only another name, by their names within a layer.
_RENAMED = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
    **{f"self_attn.{x}_proj.{kind}": f"attn_{x}.{kind}" for x in "qkv" for kind in ("weight", "bias")},
    **{f"self_attn.o_proj.{kind}": f"attn_output.{kind}" for kind in ("weight", "bias")},
    **{f"self_attn.{x}_norm.weight": f"attn_{x}_norm.weight" for x in "qk"},
    # MLA
    "self_attn.q_a_proj.weight": "attn_q_a.weight",
    "self_attn.q_a_layernorm.weight": "attn_q_a_norm.weight",
    "self_attn.q_b_proj.weight": "attn_q_b.weight",
    "self_attn.kv_a_proj_with_mqa.weight": "attn_kv_a_mqa.weight",
    "self_attn.kv_a_layernorm.weight": "attn_kv_a_norm.weight",
    # KDA
    **{f"self_attn.{x}_conv1d.weight": f"ssm_conv1d_{x}.weight" for x in "qkv"},
    "self_attn.f_a_proj.weight": "ssm_f_a.weight",
    "self_attn.f_b_proj.weight": "ssm_f_b.weight",
    "self_attn.b_proj.weight": "ssm_beta.weight",
    "self_attn.dt_bias": "ssm_dt.bias",
    "self_attn.o_norm.weight": "ssm_norm.weight",
    # MLPs
    **{f"mlp.{x}_proj.weight": f"ffn_{x}.weight" for x in _PROJECTIONS},
    **{f"block_sparse_moe.shared_experts.{x}_proj.weight": f"ffn_{x}_shexp.weight" for x in _PROJECTIONS},
    **{f"block_sparse_moe.routed_expert_{x}_proj.weight": f"ffn_routed_{x}.weight" for x in ("down", "up")},
    "block_sparse_moe.routed_expert_norm.weight": "ffn_routed_norm.weight",
    "block_sparse_moe.gate.weight": "ffn_gate_inp.weight",
    "block_sparse_moe.gate.e_score_correction_bias": "exp_probs_b.bias",
}
_ALWAYS_FLOAT32 = re.compile("ffn_gate_inp|ssm_conv1d")


class GGUFTensor(NamedTuple):
    """One tensor of the file, which is read only when it is written."""

    name: str
    shape: Shape
    pieces: Callable[[], Iterable[Tensor]]  # its values in order, in whole rows

    @property
    def is_matrix(self) -> bool:
        """Whether it may be stored in fewer bits."""
        return len(self.shape) > 1 and not _ALWAYS_FLOAT32.search(self.name)


def gguf_tensors(weights: Weights, route: Architecture, served: Served) -> list[GGUFTensor]:
    return _Converter(weights, route, served).tensors()


class _Converter:
    """Takes each entry of the folder once. One that it has no place for is an error."""

    def __init__(self, weights: Weights, route: Architecture, served: Served) -> None:
        self._weights = weights
        self._architecture = route.architecture
        self._factors = route.factors(served)
        self._model = served.model
        self._logit_scale = served.residual.logit_scale
        has_head = route.architecture == "kimi-k3" or not served.model.tie_embeddings
        self._left = {entry.name: entry for entry in weights.entries(has_head)}

    def tensors(self) -> list[GGUFTensor]:
        model = self._model
        found = list(self._made("token_embd.weight", [EMBEDDING]))
        if self._architecture == "llama" and model.rope_scaling.rope_type != "default":
            periods = [1 / model.rope.slowdown(pair, model.head_dim) for pair in range(model.head_dim // 2)]
            found.append(GGUFTensor("rope_freqs.weight", (len(periods),), lambda: [torch.tensor(periods)]))
        for layer in range(model.layers):
            found += self._layer(layer)
        found += self._depth_score("output_res_score.weight", "model.output_attn")
        found += self._made("output_norm.weight", ["model.norm.weight"])
        found += self._made("output.weight", [HEAD])
        assert not self._left, f"GGUF has no place for {min(self._left)}"
        return found

    def _layer(self, layer: int) -> Iterator[GGUFTensor]:
        model = self._model
        ours, theirs = f"model.layers.{layer}.", f"blk.{layer}."
        yield from self._depth_score(f"{theirs}attn_res_score.weight", f"{ours}self_attention")
        yield from self._depth_score(f"{theirs}ffn_res_score.weight", f"{ours}mlp")
        yield from self._attention(f"{ours}self_attn.", theirs)
        gate = "ssm_g" if model.kind(2 * layer) == "kda" else "attn_gate"
        yield from self._made(f"{theirs}{gate}.weight", [f"{ours}self_attn.g_proj.weight"])
        if model.kind(2 * layer + 1) == "moe":
            yield from self._experts(f"{ours}block_sparse_moe.", theirs)
        if self._architecture == "glm4moe":
            yield from self._made(f"{theirs}post_attention_norm.weight", [f"{ours}post_attention_layernorm.weight"])
        for name, new_name in _RENAMED.items():
            yield from self._made(theirs + new_name, [ours + name])

    def _depth_score(self, name: str, read: str) -> Iterator[GGUFTensor]:
        """The query and its keys' gain are one vector there."""
        parts = [f"{read}_res_proj.weight", f"{read}_res_norm.weight"]
        return self._made(name, parts, lambda query, gain: query[0] * self._logit_scale * gain)

    def _attention(self, ours: str, theirs: str) -> Iterator[GGUFTensor]:
        model = self._model
        # KDA's decay is stored ready for use, and its output gate as one matrix.
        yield from self._made(f"{theirs}ssm_a", [f"{ours}A_log"], lambda log_rate: -log_rate.flatten().exp())
        gate = [f"{ours}g_b_proj.weight", f"{ours}g_a_proj.weight"]
        yield from self._made(f"{theirs}ssm_g.weight", gate, torch.matmul)

        # MLA's keys and values, a head at a time, so that it can attend to the latent itself.
        def by_head(both: Tensor) -> Tensor:
            return both.unflatten(0, (model.heads, 2, model.head_dim))

        both = [f"{ours}kv_b_proj.weight"]
        yield from self._made(f"{theirs}attn_k_b.weight", both, lambda up: by_head(up)[:, 0].mT, keeps=True)
        yield from self._made(f"{theirs}attn_v_b.weight", both, lambda up: by_head(up)[:, 1])

        # These two architectures turn each channel with its neighbour.
        turned: dict[str, tuple[int, int]] = {}  # the rows of a head, and how many at its end are rotary
        if self._architecture == "llama":
            names = [f"{x}_proj.{kind}" for x in "qk" for kind in ("weight", "bias")]
            turned = dict.fromkeys(names, (model.head_dim, model.head_dim))
        elif self._architecture == "deepseek2" and not model.mla.interleaved:
            shared = model.mla.shared_key_dim
            turned = dict.fromkeys(["q_proj.weight", "q_b_proj.weight"], (model.head_dim + shared, shared))
            turned["kv_a_proj_with_mqa.weight"] = (model.mla.kv_rank + shared, shared)
        for name, sizes in turned.items():
            yield from self._made(theirs + _RENAMED[f"self_attn.{name}"], [ours + name], partial(_interleaved, *sizes))

    def _experts(self, ours: str, theirs: str) -> Iterator[GGUFTensor]:
        moe = self._model.moe
        for name, short in _PROJECTIONS.items():
            experts = [self._left.pop(f"{ours}experts.{expert}.{short}.weight") for expert in range(moe.experts)]
            shape = experts[0].shape
            yield GGUFTensor(
                f"{theirs}ffn_{name}_exps.weight", (moe.experts, *shape), partial(map, self._read, experts)
            )
            if not moe.shared_experts and self._architecture != "kimi-k3":
                yield GGUFTensor(f"{theirs}ffn_{name}_shexp.weight", shape, partial(map, torch.zeros, [shape]))

    def _made(
        self, name: str, parts: Sequence[str], compute: Callable[..., Tensor] = lambda same: same, keeps: bool = False
    ) -> Iterator[GGUFTensor]:
        """Yields the tensor that `compute` makes of these parts, if the model has them."""
        if parts[0] not in self._left:
            return
        entries = [self._left[part] if keeps else self._left.pop(part) for part in parts]
        shape = compute(*(torch.empty(entry.shape, device="meta") for entry in entries)).shape
        yield GGUFTensor(name, tuple(shape), lambda: [compute(*map(self._read, entries))])

    def _read(self, entry: Entry) -> Tensor:
        values = self._weights.read(entry, self._factors)
        self._weights.require_finite(values, entry)
        return values


def _interleaved(head_rows: int, rotary_rows: int, weight: Tensor) -> Tensor:
    """Moves the second half of each head's rotary rows between those of the first."""
    plain, rotary = weight.unflatten(0, (-1, head_rows)).split([head_rows - rotary_rows, rotary_rows], dim=1)
    rotary = rotary.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return torch.cat([plain, rotary], dim=1).flatten(0, 1)
