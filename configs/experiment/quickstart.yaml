# @package _global_
# What `make train` runs, on two ranks.
defaults:
  - override /model: tiny
  - override /residual: block

residual:
  block_size: 2
parallel:
  pp: 2
  vpp: 2
data:
  paths: [runs/data/stdlib]
train:
  steps: 300
  global_batch: 16
  micro_batch: 4
run:
  dir: runs/quickstart
  share_gpus: true # so that one GPU is enough
