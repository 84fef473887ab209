# @package _global_
# The first phase of Kimi K3's recipe at full size, for 4,096 H100s. It needs data.paths.
# The batch, the rate, the length of the run and the layout are assumed.
defaults:
  - override /model: kimi_k3
  - override /residual: block
  - override /optim: muon

model:
  mtp_layers: 1
  moe:
    balancing: quantile
    balance_weight: 0
residual:
  block_size: 24 # 8 blocks
optim:
  lr: 2.0e-4
  schedule: cosine
  warmup_steps: 2250 # 1%
  weight_decay: 0.1
  muon_per_head: true
  qk_clip: 100
train:
  steps: 225000 # 15T tokens
  global_batch: 8192 # 67M tokens
  micro_batch: 1
  seq_len: 8192
  recompute: selective
parallel: # from `attnres plan --best`
  tp: 2
  cp: 4
  ep: 32
  pp: 32
eval:
  every: 1000
  batches: 1
diagnostics:
  every: 1000
checkpoint:
  every: 250
  keep_every: 10000
run:
  dir: runs/kimi_k3
