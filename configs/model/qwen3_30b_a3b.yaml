# Qwen3-30B-A3B, with the sizes of the released model's config.json.
family: qwen3_moe
layers: 48
hidden: 2048
vocab_size: 151936
heads: 32
kv_heads: 4
head_dim: 128
qk_norm: true
rope_base: 1.0e6
norm_eps: 1.0e-6
mlp_hidden: 6144
moe:
  experts: 128
  top_k: 8
  expert_hidden: 768
  shared_experts: 0
  dense_layers: 0
  score: softmax
  bias_rate: 0
  balance_weight: 1.0e-3
