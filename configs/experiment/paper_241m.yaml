# @package _global_
# The 241M rung of the paper's scaling ladder, for 8 GPUs. It needs data.paths.
defaults:
  - override /model: paper_241m
  - override /residual: block
  - override /optim: muon # assumed

residual:
  block_size: 3 # assumed: 9 blocks
  query_lr_multiplier: 1 # the paper gives the queries no rate of their own
optim:
  lr: 2.80e-3
  schedule: cosine
  warmup_steps: 250 # assumed
train:
  steps: 21648 # 45.4B tokens
  global_batch: 256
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
  dir: runs/paper_241m
