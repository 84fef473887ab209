# The 436M rung of the paper's scaling ladder.
defaults:
  - paper_48b # assumed: the pattern, head sizes, latent rank, vocabulary and routing are the large model's
  - _self_

layers: 16
hidden: 1168
heads: 16
mlp_hidden: 4752 # assumed: 9 experts' width
moe:
  experts: 64 # assumed
  expert_hidden: 528
