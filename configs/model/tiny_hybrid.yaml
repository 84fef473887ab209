# `tiny` with Kimi Linear's attention: three KDA layers for each of MLA, and MLA last.
defaults:
  - tiny
  - _self_

attention: [kda, kda, kda, mla]
last_attention: mla
kv_heads: null
mla:
  kv_rank: 48
  shared_key_dim: 16
