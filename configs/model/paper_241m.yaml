# The 241M rung of the paper's scaling ladder.
defaults:
  - paper_48b # assumed: the pattern, head sizes, latent rank, vocabulary and routing are the large model's
  - _self_

layers: 13
hidden: 960
heads: 13
mlp_hidden: 3888 # assumed: 9 experts' width
moe:
  experts: 64 # assumed
  expert_hidden: 432
