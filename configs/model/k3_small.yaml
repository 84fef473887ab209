# Kimi K3's design at a seventh of its width. The heads and MLA's latent keep their sizes, which vLLM's kernels need,
# and SGLang needs a width that is a multiple of 1024.
defaults:
  - kimi_k3
  - _self_

layers: 25
hidden: 1024
heads: 16
mla:
  q_rank: 256
mlp_hidden: 4864
moe:
  experts: 128
  top_k: 8
  expert_hidden: 512
  latent_dim: 512
