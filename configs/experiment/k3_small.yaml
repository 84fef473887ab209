# @package _global_
# Kimi K3's recipe for one node of 8 GPUs, at sizes that vLLM, SGLang, MLX and llama.cpp all take. It needs data.paths.
# The batch, the rate and the length of the run are assumed.
defaults:
  - override /model: k3_small
  - override /residual: block
  - override /optim: muon

model:
  mtp_layers: 1
  moe:
    balancing: quantile
    balance_weight: 0
residual:
  block_size: 8 # 7 blocks
optim:
  lr: 1.5e-3
  schedule: cosine
  warmup_steps: 250 # 1%
  weight_decay: 0.1
  muon_per_head: true
  qk_clip: 100
train:
  steps: 25000 # 52B tokens
  global_batch: 256 # 2M tokens
  micro_batch: 1
  seq_len: 8192
stages:
  long_context:
    first_step: 23751 # the last 5%
    train: { seq_len: 65536, global_batch: 32 }
    parallel: { cp: 8 }
eval:
  every: 500
  batches: 2
diagnostics:
  every: 500
checkpoint:
  every: 1000
run:
  dir: runs/k3_small
