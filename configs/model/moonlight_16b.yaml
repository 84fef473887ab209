# Moonlight-16B-A3B, with the sizes of the released model's config.json.
family: deepseek_v3
layers: 27
hidden: 2048
vocab_size: 163840
attention: [mla]
heads: 16
head_dim: 128
rope_base: 50000
mla:
  kv_rank: 512
  shared_key_dim: 64
  rope: true
  interleaved: true
mlp_hidden: 11264
moe:
  experts: 64
  top_k: 6
  expert_hidden: 1408
  shared_experts: 2
  dense_layers: 1
  route_scale: 2.446
