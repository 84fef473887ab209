# `tiny_hybrid` with each part of Kimi K3, and with its constants for the activation and the decay.
defaults:
  - tiny_hybrid
  - _self_

mla:
  q_rank: 64
  output_gate: true
kda:
  full_rank_gate: true
  decay_lower_bound: -5
activation: situ
situ_beta: 4
situ_linear_beta: 25
moe:
  latent_dim: 64
  shared_experts: 2
