# The run that our study is about: small.yaml at four times the width. Its ladder is what two cores can train.
defaults:
  - small
  - _self_

model:
  hidden: 256
  heads: 16
  mlp_hidden: 512
train:
  steps: 13000
  global_batch: 16
  micro_batch: 16
