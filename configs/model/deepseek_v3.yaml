# DeepSeek-V3, with the sizes of the released model's config.json, and without its layer for multi-token prediction.
# The rotary scaling is the released model's. It was pretrained without, on 4,096 positions.
family: deepseek_v3
layers: 61
hidden: 7168
vocab_size: 129280
attention: [mla]
heads: 128
head_dim: 128
norm_eps: 1.0e-6
rope_scaling:
  rope_type: yarn
  factor: 40
  original_max_position_embeddings: 4096
  mscale: 1
  mscale_all_dim: 1
mla:
  q_rank: 1536
  kv_rank: 512
  shared_key_dim: 64
  rope: true
  interleaved: true
mlp_hidden: 18432
moe:
  experts: 256
  top_k: 8
  expert_hidden: 2048
  shared_experts: 1
  dense_layers: 3
  route_scale: 2.5
  groups: 8
  top_groups: 4
