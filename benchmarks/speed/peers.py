"""Other trainers' models at our shape, without AttnRes. Each is an optional install.

They run wholly in bf16 with fused AdamW, which spares them the float32 gradients and master weights that we keep.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention, silu

from attnres_parallel.world import joined
from attnres_train.config.schema import Config
from benchmarks.speed.clock import measure
from benchmarks.speed.whole_step import LEARNING_RATE, random_batch, with_throughput


def time_megatron(device: torch.device, config: Config) -> dict[str, Any]:
    """Its GPT model, on Transformer Engine with every fusion if that is installed."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_utils

    model, moe, on_gpu = config.model, config.model.moe, device.type == "cuda"
    has_te = on_gpu and find_spec("transformer_engine") is not None
    fusions = ("moe_grouped_gemm", "moe_permute_fusion", "moe_router_fusion", "apply_rope_fusion")
    settings = TransformerConfig(
        num_layers=model.layers, hidden_size=model.hidden, ffn_hidden_size=model.mlp_hidden,
        num_attention_heads=model.heads, num_query_groups=model.key_heads, kv_channels=model.head_dim,
        normalization="RMSNorm", gated_linear_unit=True, activation_func=silu, add_bias_linear=False,
        hidden_dropout=0.0, attention_dropout=0.0, bf16=True, params_dtype=torch.bfloat16,
        num_moe_experts=moe.experts, moe_router_topk=moe.top_k, moe_ffn_hidden_size=moe.expert_hidden,
        moe_layer_freq=[int(layer >= moe.dense_layers) for layer in range(model.layers)],
        moe_shared_expert_intermediate_size=moe.shared_experts * moe.expert_hidden,
        moe_router_score_function="sigmoid", moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall", bias_activation_fusion=True, bias_dropout_fusion=True,
        cross_entropy_loss_fusion=True, cross_entropy_fusion_impl="te" if has_te else "native",
        use_cpu_initialization=not on_gpu, **dict.fromkeys(fusions, has_te),
    )  # fmt: skip
    with joined(device, 60):
        parallel_state.initialize_model_parallel()
        if on_gpu:
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        else:
            _let_megatron_rehearse()
        spec = get_gpt_decoder_block_spec(settings, has_te, normalization="RMSNorm")
        if not has_te:
            moe_utils.te_general_gemm = None  # its router reads this name, which only that import defines
            for layer in spec.layer_specs:
                layer.submodules.self_attention.submodules.core_attention = _FusedAttention
        gpt = GPTModel(settings, spec, model.vocab_size, config.train.seq_len, position_embedding_type="rope")
        result = _time(gpt, lambda tokens, labels: gpt(tokens, None, None, labels=labels).mean(), config, device)
    return {"transformer_engine": has_te} | result


def time_torchtitan(device: torch.device, config: Config) -> dict[str, Any]:
    """Release 0.2.2, compiled its own way. Its Qwen3 has no dense first layer, so that one has experts too."""
    from torchtitan.config.job_config import Compile
    from torchtitan.models.llama4.infra.parallelize import apply_compile
    from torchtitan.models.moe import MoEArgs
    from torchtitan.models.qwen3 import Qwen3Model, Qwen3ModelArgs

    model, moe = config.model, config.model.moe
    arguments = Qwen3ModelArgs(
        dim=model.hidden, n_layers=model.layers, n_heads=model.heads, n_kv_heads=model.key_heads,
        head_dim=model.head_dim, vocab_size=model.vocab_size, qk_norm=False, max_seq_len=config.train.seq_len,
        moe_enabled=True, moe_inter_dim=moe.expert_hidden,
        moe_args=MoEArgs(moe.experts, moe.shared_experts, route_norm=True, top_k=moe.top_k, score_before_experts=False),
    )  # fmt: skip
    with device, torch.no_grad():
        qwen = Qwen3Model(arguments)
        qwen.init_weights(buffer_device=device)
    if device.type == "cuda":
        apply_compile(qwen, Compile(enable=True), ep_enabled=False)
    loss = _loss_on(device)
    return _time(qwen, lambda tokens, labels: loss(qwen(tokens), labels), config, device)


def time_transformers(device: torch.device, config: Config) -> dict[str, Any]:
    """Its GLM-4 MoE, which is our architecture, with grouped products and each layer compiled."""
    from transformers import AutoModelForCausalLM, Glm4MoeConfig

    model, moe = config.model, config.model.moe
    settings = Glm4MoeConfig(
        vocab_size=model.vocab_size, hidden_size=model.hidden, intermediate_size=model.mlp_hidden,
        num_hidden_layers=model.layers, num_attention_heads=model.heads, num_key_value_heads=model.key_heads,
        head_dim=model.head_dim, moe_intermediate_size=moe.expert_hidden, num_experts_per_tok=moe.top_k,
        n_routed_experts=moe.experts, n_shared_experts=moe.shared_experts, first_k_dense_replace=moe.dense_layers,
        use_cache=False,
    )  # fmt: skip
    with device:
        glm = AutoModelForCausalLM.from_config(
            settings, attn_implementation="sdpa", experts_implementation="grouped_mm"
        )
    if device.type == "cuda":
        for layer in glm.model.layers:
            layer.compile(dynamic=False)
    loss = _loss_on(device)
    return _time(glm, lambda tokens, labels: loss(glm(tokens).logits, labels), config, device)


PEERS = {"megatron-core": time_megatron, "torchtitan": time_torchtitan, "transformers": time_transformers}


def _time(
    model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor], config: Config, device: torch.device
) -> dict[str, Any]:
    model.to(device).train()
    for parameter in model.parameters():  # buffers, such as rotations and counts, keep their dtype
        parameter.data = parameter.data.bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    tokens, labels = (rows.contiguous().to(device).split(config.train.micro_batch) for rows in random_batch(config)[:2])

    def step() -> None:
        for microbatch in zip(tokens, labels, strict=True):
            loss(*microbatch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    parameters = sum(parameter.numel() for parameter in model.parameters())
    return {"parameters": parameters} | with_throughput(measure(step, device, repeats=3), config)


def _loss_on(device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    return torch.compile(loss, dynamic=False) if device.type == "cuda" else loss


class _FusedAttention(nn.Module):
    """Without Transformer Engine, megatron-core's own would build the whole score matrix."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
        q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (q, k, v))
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).permute(2, 0, 1, 3).flatten(2)


def _let_megatron_rehearse() -> None:
    """It asks for the current GPU and its streams everywhere."""
    from unittest.mock import MagicMock

    from megatron.core.transformer.moe import token_dispatcher

    torch.compiler.set_stance("force_eager")
    vars(torch.cuda).update(dict.fromkeys(("Stream", "current_stream", "stream", "synchronize"), MagicMock()))
    vars(torch.cuda).update(current_device=lambda: "cpu")
    token_dispatcher.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, **_: (
        tensor.numpy() if as_numpy and isinstance(tensor, Tensor) else tensor
    )
