# A deep, narrow MoE model on bytes.
model:
  layers: 16
  hidden: 256
  heads: 4
  kv_heads: null
  head_dim: 64
  mlp_hidden: 384
  norm_eps: 1.0e-8 # a mix of N sources is N times smaller than their sum, and all arms should start as one function
  moe:
    experts: 8
    top_k: 2
    expert_hidden: 128
residual:
  block_size: 4 # 8 blocks
optim:
  warmup_steps: 60
train:
  steps: 1000
  global_batch: 32
  micro_batch: 32
  seq_len: 512
  spike_sigmas: null # a skipped step would give one arm other data
eval:
  every: 125
  batches: 16
diagnostics:
  every: 500
checkpoint:
  every: 500
  keep: 1
wandb:
  mode: disabled
