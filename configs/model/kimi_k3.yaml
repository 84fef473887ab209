# Kimi K3's language model, with 2.78T parameters and 104B of them active. The sizes are the released model's.
# Its blocks are 24 sublayers long: experiment=kimi_k3 has that, and the training methods.
layers: 93
hidden: 7168
vocab_size: 163840
attention: [kda, kda, kda, mla]
last_attention: mla
heads: 96
head_dim: 128
mla:
  q_rank: 1536
  kv_rank: 512
  shared_key_dim: 64
  output_gate: true
kda:
  full_rank_gate: true
  decay_lower_bound: -5
activation: situ
situ_beta: 4
situ_linear_beta: 25
mlp_hidden: 33792
moe:
  experts: 896
  top_k: 16
  expert_hidden: 3072
  latent_dim: 3584
  shared_experts: 2
  dense_layers: 1
