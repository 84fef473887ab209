"""Other trainers' models at our shape, without AttnRes. Each is an optional install.

They hold one copy of each weight and train it with fused AdamW. In bf16 that spares them the float32 gradients and
master weights that we keep.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention, silu

from attnres_parallel.runtime.world import joined
from attnres_train.schema.config import Config


class Setting(NamedTuple):
    """One way to run a peer. `fusions` is what it compiles itself; `layers` compiles each layer as a whole too."""

    compile: Literal["eager", "fusions", "layers"]
    experts: Literal["loop", "grouped"]

    def __str__(self) -> str:
        return f"compile={self.compile} experts={self.experts}"


@dataclass(frozen=True)
class PeerModel:
    """A peer's model, and how to call it."""

    module: nn.Module
    loss: Callable[[Tensor, Tensor], Tensor]  # from tokens and labels
    expert_counts: Callable[[Tensor], Tensor] = lambda counts: counts  # from the second argument of its `experts`


def has_transformer_engine(device: torch.device) -> bool:
    return device.type == "cuda" and find_spec("transformer_engine") is not None


def settings_of(peer: str, device: torch.device, dtype: str) -> list[Setting]:
    """Those that are worth a try. A GPU has time for one, which is the peer's own advice."""
    if device.type == "cuda":
        loops = peer == "megatron-core" and not has_transformer_engine(device)
        return [Setting("layers" if peer == "transformers" else "fusions", "loop" if loops else "grouped")]
    if peer == "megatron-core":  # its grouped products are Transformer Engine's
        return [Setting("eager", "loop"), Setting("fusions", "loop"), Setting("layers", "loop")]
    if peer == "torchtitan":  # its grouped products round to bf16
        grouped = [Setting("eager", "grouped"), Setting("fusions", "grouped")] if dtype == "bfloat16" else []
        return [Setting("eager", "loop"), Setting("fusions", "loop"), *grouped]
    # Not its `batched_mm`, which copies an expert's weights for every token.
    return [
        Setting("eager", "loop"),
        Setting("eager", "grouped"),
        Setting("layers", "loop"),
        Setting("layers", "grouped"),
    ]


@contextmanager
def megatron(device: torch.device, config: Config, setting: Setting) -> Iterator[PeerModel]:
    """Its GPT model, on Transformer Engine with every fusion if that is installed."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_utils

    model, moe, on_gpu = config.model, config.model.moe, device.type == "cuda"
    has_te = has_transformer_engine(device)
    dtype = getattr(torch, config.train.dtype_on(device.type))
    te_fusions = ("moe_grouped_gemm", "moe_permute_fusion", "moe_router_fusion", "apply_rope_fusion")
    own_fusions = ("bias_activation_fusion", "bias_dropout_fusion", "cross_entropy_loss_fusion")
    settings = TransformerConfig(
        num_layers=model.layers, hidden_size=model.hidden, ffn_hidden_size=model.mlp_hidden,
        num_attention_heads=model.heads, num_query_groups=model.key_heads, kv_channels=model.head_dim,
        normalization="RMSNorm", gated_linear_unit=True, activation_func=silu, add_bias_linear=False,
        hidden_dropout=0.0, attention_dropout=0.0, bf16=dtype == torch.bfloat16, params_dtype=dtype,
        num_moe_experts=moe.experts, moe_router_topk=moe.top_k, moe_ffn_hidden_size=moe.expert_hidden,
        moe_layer_freq=[int(layer >= moe.dense_layers) for layer in range(model.layers)],
        moe_shared_expert_intermediate_size=moe.shared_experts * moe.expert_hidden,
        moe_router_score_function="sigmoid", moe_router_load_balancing_type="none",
        moe_router_topk_scaling_factor=moe.route_scale, moe_token_dispatcher_type="alltoall",
        cross_entropy_fusion_impl="te" if has_te else "native", use_cpu_initialization=not on_gpu,
        **dict.fromkeys(te_fusions, has_te), **dict.fromkeys(own_fusions, setting.compile != "eager"),
    )  # fmt: skip
    stance = "force_eager" if setting.compile == "eager" else "default"
    with joined(device, 60), torch.compiler.set_stance(stance):
        parallel_state.initialize_model_parallel()
        if on_gpu:
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        else:
            _let_megatron_run_on_a_cpu()
        spec = get_gpt_decoder_block_spec(settings, has_te, normalization="RMSNorm")
        if not has_te:
            moe_utils.te_general_gemm = None  # its router reads this name, which only that import defines
            for layer in spec.layer_specs:
                layer.submodules.self_attention.submodules.core_attention = _FusedAttention
        gpt = GPTModel(settings, spec, model.vocab_size, config.train.seq_len, position_embedding_type="rope")
        if setting.compile == "layers":
            for layer in gpt.decoder.layers:
                _compile_around_experts(layer)
        yield PeerModel(gpt, lambda tokens, labels: gpt(tokens, None, None, labels=labels).mean())


@contextmanager
def torchtitan(device: torch.device, config: Config, setting: Setting) -> Iterator[PeerModel]:
    """The Qwen3 of release 0.2.2, compiled its own way."""
    from torchtitan.config.job_config import Compile
    from torchtitan.models.llama4.infra.parallelize import apply_compile
    from torchtitan.models.moe import MoEArgs
    from torchtitan.models.qwen3 import Qwen3Model, Qwen3ModelArgs
    from torchtitan.models.qwen3.model.model import TransformerBlock

    model, moe = config.model, config.model.moe
    routing = MoEArgs(
        moe.experts, moe.shared_experts, route_norm=True, route_scale=moe.route_scale, top_k=moe.top_k,
        score_before_experts=False, use_grouped_mm=setting.experts == "grouped",
    )  # fmt: skip
    arguments = Qwen3ModelArgs(
        dim=model.hidden, n_layers=model.layers, n_heads=model.heads, n_kv_heads=model.key_heads,
        head_dim=model.head_dim, vocab_size=model.vocab_size, qk_norm=False, max_seq_len=config.train.seq_len,
        hidden_dim=model.mlp_hidden, moe_enabled=True, moe_inter_dim=moe.expert_hidden, moe_args=routing,
    )  # fmt: skip
    with device, torch.no_grad():
        qwen = Qwen3Model(arguments)
        for layer in range(moe.dense_layers):
            qwen.layers[str(layer)] = TransformerBlock(layer, replace(arguments, moe_enabled=False))
        qwen.init_weights(buffer_device=device)
    if device.type == "cpu":
        _let_torchtitan_run_on_a_cpu()
    if setting.compile != "eager":
        apply_compile(qwen, Compile(enable=True), ep_enabled=False)
    loss = _cross_entropy(setting)
    yield PeerModel(qwen, lambda tokens, labels: loss(qwen(tokens), labels))


@contextmanager
def transformers(device: torch.device, config: Config, setting: Setting) -> Iterator[PeerModel]:
    """Its GLM-4 MoE, which is our architecture."""
    from transformers import AutoModelForCausalLM, Glm4MoeConfig

    model, moe = config.model, config.model.moe
    settings = Glm4MoeConfig(
        vocab_size=model.vocab_size, hidden_size=model.hidden, intermediate_size=model.mlp_hidden,
        num_hidden_layers=model.layers, num_attention_heads=model.heads, num_key_value_heads=model.key_heads,
        head_dim=model.head_dim, moe_intermediate_size=moe.expert_hidden, num_experts_per_tok=moe.top_k,
        n_routed_experts=moe.experts, n_shared_experts=moe.shared_experts, first_k_dense_replace=moe.dense_layers,
        routed_scaling_factor=moe.route_scale, partial_rotary_factor=1.0, use_cache=False,
    )  # fmt: skip
    experts = "grouped_mm" if setting.experts == "grouped" else "eager"
    with device:
        glm = AutoModelForCausalLM.from_config(settings, attn_implementation="sdpa", experts_implementation=experts)
    if setting.compile == "layers":
        # torch compiles grouped products only in bf16.
        is_traceable = setting.experts == "grouped" and config.train.dtype_on(device.type) == "bfloat16"
        for layer in glm.model.layers:
            if is_traceable:
                layer.compile(dynamic=False)
            else:
                _compile_around_experts(layer)
    loss = _cross_entropy(setting)
    yield PeerModel(
        glm,
        lambda tokens, labels: loss(glm(tokens).logits, labels),
        lambda choices: choices.flatten().bincount(minlength=moe.experts),
    )


PEERS = {"megatron-core": megatron, "torchtitan": torchtitan, "transformers": transformers}


def _compile_around_experts(layer: Any) -> None:
    """A loop over experts has other sizes in every pass, and would be compiled again each time."""
    mlp = layer.mlp
    if hasattr(mlp, "experts"):
        eager = mlp if hasattr(mlp, "token_dispatcher") else mlp.experts  # megatron-core's reads those sizes too
        eager.forward = torch.compiler.disable(eager.forward)
    layer.forward = torch.compile(layer.forward, dynamic=False)


def _cross_entropy(setting: Setting) -> Callable[[Tensor, Tensor], Tensor]:
    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    return loss if setting.compile == "eager" else torch.compile(loss, dynamic=False)


class _FusedAttention(nn.Module):
    """Without Transformer Engine, megatron-core's own would build the whole score matrix."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
        q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (q, k, v))
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).permute(2, 0, 1, 3).flatten(2)


class _NoStream(nullcontext[None]):
    """Stands in for a CUDA stream, and for its events."""

    def wait_stream(self, _: object) -> None:
        pass

    def record_event(self) -> "_NoStream":
        return self

    def synchronize(self) -> None:
        pass


def _let_megatron_run_on_a_cpu() -> None:
    """It asks for the current GPU and its streams everywhere."""
    from megatron.core.transformer.moe import token_dispatcher

    for name in ("Stream", "current_stream", "stream", "synchronize"):
        setattr(torch.cuda, name, lambda *_: _NoStream())  # the compiler wants another function under each name
    vars(torch.cuda).update(current_device=lambda: "cpu")
    token_dispatcher.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, **_: (
        tensor.numpy() if as_numpy and isinstance(tensor, Tensor) else tensor
    )


def _let_torchtitan_run_on_a_cpu() -> None:
    """It counts each expert's tokens with a histogram of integers, and pads them with a Triton kernel."""
    from torchtitan.models.moe import utils

    vars(torch).update(histc=lambda choices, **bins: choices.float().histc(**bins).long())
    utils.generate_permute_indices = partial(utils.generate_permute_indices, use_cpu=True)
