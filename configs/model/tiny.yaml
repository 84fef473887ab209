# An 8-expert model for byte-level text, small enough for a CPU.
layers: 4
hidden: 128
vocab_size: 264 # 256 bytes and the end of a document, rounded up so that tensor parallelism can split it
heads: 4
kv_heads: 2
head_dim: 32
mlp_hidden: 192
moe:
  experts: 8
  top_k: 2
  expert_hidden: 64
  shared_experts: 1
  dense_layers: 1
