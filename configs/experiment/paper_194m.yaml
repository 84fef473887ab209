# @package _global_
# The 194M rung of the paper's scaling ladder, for 8 GPUs. It needs data.paths.
defaults:
  - override /model: paper_194m
  - override /residual: block
  - override /optim: muon # assumed

residual:
  block_size: 3 # assumed: 8 blocks
  query_lr_multiplier: 1 # the paper gives the queries no rate of their own
optim:
  lr: 2.99e-3
  schedule: cosine
  warmup_steps: 250 # assumed
train:
  steps: 24605 # 38.7B tokens
  global_batch: 192
  micro_batch: 1
  seq_len: 8192
eval:
  every: 500
  batches: 2
diagnostics:
  every: 500
checkpoint:
  every: 1000
run:
  dir: runs/paper_194m
