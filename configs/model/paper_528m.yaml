# The 528M rung of the paper's scaling ladder.
defaults:
  - paper_48b # assumed: the pattern, head sizes, latent rank, vocabulary and routing are the large model's
  - _self_

layers: 17
hidden: 1264
heads: 17
mlp_hidden: 5040 # assumed: 9 experts' width
moe:
  experts: 64 # assumed
  expert_hidden: 560
