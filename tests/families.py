"""Small random models of each open family, built by transformers itself, with settings away from the defaults."""

import copy

import torch
import transformers

from small import noise

SIZES = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "bos_token_id": 256,
    "eos_token_id": 256,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 16,
}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "qk_rope_head_dim": 6,
    "moe_intermediate_size": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
}
QWEN_MOE = {"head_dim": 10, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
VARIANTS = {
    "llama": ("Llama", {"tie_word_embeddings": True, "head_dim": 12, "rope_parameters": LLAMA3}),
    "mistral": ("Mistral", {"sliding_window": 5, "head_dim": 6}),
    "qwen2": (
        "Qwen2",
        {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1, "rope_parameters": YARN},
    ),
    "qwen3": ("Qwen3", {"head_dim": 10, "attention_bias": True, "tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3Moe", QWEN_MOE | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "qwen3_moe_renormalised": ("Qwen3Moe", QWEN_MOE | {"norm_topk_prob": True}),
    "deepseek_v3": (
        "DeepseekV3",
        DEEPSEEK
        | {
            "q_lora_rank": 20,
            "n_group": 4,
            "topk_group": 2,
            "rope_parameters": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7, "beta_fast": 2.0, "beta_slow": 0.2},
        },
    ),
    "kimi_k2": (
        "DeepseekV3",
        DEEPSEEK
        | {
            "q_lora_rank": 20,
            "n_group": 1,
            "topk_group": 1,
            "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 1.0, "beta_slow": 1.0},
        },
    ),
    "moonlight": (
        "DeepseekV3",
        DEEPSEEK
        | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "norm_topk_prob": False, "rope_interleave": False},
    ),
}


def family_model(variant, head="ForCausalLM", **changes):
    family, settings = VARIANTS[variant]
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**copy.deepcopy(SIZES | settings | changes))
    model = getattr(transformers, family + head)(config)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:  # gains off one, and biases off zero
            tensor.add_(noise(name, tensor.shape), alpha=0.1)
    return model.eval()
