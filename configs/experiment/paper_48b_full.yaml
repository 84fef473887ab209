# @package _global_
# The paper's whole large run, for 1,024 H100s: 1T tokens, about 400B of mid-training, then a context of 32K.
# Point data.sources at your data, and best add data.val_sets. The paper gives no mixture, rates or layout.
defaults:
  - paper_48b
  - _self_

train:
  tokens: 1.42e12
optim:
  decay_tokens: 2e11 # assumed
data:
  sources: {web: data/web, quality: data/quality, long: data/long}
  weights: {web: 1}
stages:
  mid_training:
    after_tokens: 1e12
    restart_schedule: true
    data:
      weights: {web: 0.3, quality: 0.7} # assumed
    optim: {lr: 1.1e-4, schedule: cosine, warmup_steps: 0} # assumed: on from where the decay ended
  long_context: # its 20B tokens are assumed. The model has no rotary positions to scale
    after_tokens: 1.4e12
    data:
      weights: {quality: 0.4, long: 0.6} # assumed
    train: {seq_len: 32768, global_batch: 256}
    parallel: {cp: 8}
run:
  dir: runs/paper_48b_full
