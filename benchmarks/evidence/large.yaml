# The run that our study is about: small.yaml at four times the width. Its ladder is what two cores can train.
defaults:
  - small
  - _self_

model:
  hidden: 256
  heads: 16
  mlp_hidden: 512
optim:
  mup_width: 56 # the same under every budget, so that their rates compare
  lr: 0.016
train:
  steps: 26000
