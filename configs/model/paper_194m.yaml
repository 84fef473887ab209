# The 194M rung of the paper's scaling ladder.
defaults:
  - paper_48b # assumed: the pattern, head sizes, latent rank, vocabulary and routing are the large model's
  - _self_

layers: 12
hidden: 896
heads: 12
mlp_hidden: 3600 # assumed: 9 experts' width
moe:
  experts: 64 # assumed
  expert_hidden: 400
