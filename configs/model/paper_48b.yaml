# Kimi Linear with 48B parameters, 3B of them active. The sizes are the released model's.
layers: 27
hidden: 2304
vocab_size: 163840
attention: [kda, kda, kda, mla]
last_attention: mla
heads: 32
head_dim: 128
mla:
  kv_rank: 512
  shared_key_dim: 64
  rope: false
kda:
  conv_size: 4
mlp_hidden: 9216
moe:
  experts: 256
  top_k: 8
  expert_hidden: 1024
  shared_experts: 1
  dense_layers: 1
  route_scale: 2.446
