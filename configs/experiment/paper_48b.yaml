# @package _global_
# The first phase of the paper's large run, for 1,024 H100s. It needs data.paths.
defaults:
  - override /model: paper_48b
  - override /residual: block
  - override /optim: muon

residual:
  block_size: 6 # 9 blocks
  query_lr_multiplier: 1 # the paper gives the queries no rate of their own
optim:
  lr: 1.1e-3 # assumed
  schedule: wsd
  warmup_steps: 2000 # assumed
  decay_fraction: 0.2 # assumed
train:
  steps: 119209 # 1T tokens
  global_batch: 2048 # 8M tokens
  micro_batch: 1
  seq_len: 4096
parallel: # assumed
  pp: 4
  vpp: 2
  ep: 8
eval:
  every: 1000
  batches: 1
diagnostics:
  every: 1000
checkpoint:
  every: 500
  keep_every: 10000
run:
  dir: runs/paper_48b
