# A dense model on bytes, which trains in about a minute on one core. It needs data.paths.
model:
  layers: 8
  hidden: 64
  heads: 4
  kv_heads: null
  head_dim: 16
  mlp_hidden: 128
  norm_eps: 1.0e-8 # a mix of N sources is N times smaller than their sum, and all arms should start as one function
  moe:
    experts: 0
residual:
  block_size: 2
optim:
  lr: 0.008
train:
  steps: 400
  global_batch: 8
  micro_batch: 8
  seq_len: 64
  spike_sigmas: null # a skipped step would give one arm other data
eval:
  every: 400
  batches: 48
diagnostics:
  every: 400
log:
  every: 50
checkpoint:
  every: 400
  keep: 1
wandb:
  mode: disabled
