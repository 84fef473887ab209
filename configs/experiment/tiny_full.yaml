# @package _global_
# A tiny twin of paper_48b_full, with the same stages and a batch ramp. It runs on one or two ranks.
defaults:
  - override /model: tiny_hybrid
  - override /residual: block
  - override /optim: muon

train:
  tokens: 7168
  seq_len: 32
  global_batch: 8
  start_batch: 4
  ramp_tokens: 512
  micro_batch: 2
optim:
  schedule: wsd
  warmup_tokens: 512
  decay_tokens: 1024
data:
  sources: {web: data/web, quality: data/quality, long: data/long}
  weights: {web: 1}
stages:
  mid_training:
    after_tokens: 4096
    restart_schedule: true
    data:
      weights: {web: 0.3, quality: 0.7}
    optim: {lr: 3e-4, schedule: cosine, warmup_steps: 0}
  long_context:
    after_tokens: 6144
    data:
      weights: {quality: 0.4, long: 0.6}
    train: {seq_len: 128, global_batch: 2, micro_batch: 1}
checkpoint:
  every: 5
run:
  dir: runs/tiny_full
