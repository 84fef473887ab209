# A deep, narrow MoE model on bytes, small enough for two cores.
model:
  layers: 16
  hidden: 64
  heads: 2
  kv_heads: null
  head_dim: 32
  mlp_hidden: 144
  norm_eps: 1.0e-8 # a mix of N sources is N times smaller than their sum, and all arms should start as one function
  moe:
    experts: 8
    top_k: 2
    expert_hidden: 48
residual:
  block_size: 4 # 8 blocks
optim:
  warmup_steps: 40
train:
  steps: 640
  global_batch: 16
  micro_batch: 16
  seq_len: 128
  spike_sigmas: null # a skipped step would give one arm other data
eval:
  every: 160
  batches: 32
diagnostics:
  every: 160
checkpoint:
  every: 80
  keep: 1
wandb:
  mode: disabled
