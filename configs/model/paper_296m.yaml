# The 296M rung of the paper's scaling ladder.
defaults:
  - paper_48b # assumed: the pattern, head sizes, latent rank, vocabulary and routing are the large model's
  - _self_

layers: 14
hidden: 1024
heads: 14
mlp_hidden: 4176 # assumed: 9 experts' width
moe:
  experts: 64 # assumed
  expert_hidden: 464
