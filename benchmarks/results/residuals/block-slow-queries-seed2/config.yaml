model:
  layers: 16
  hidden: 64
  vocab_size: 264
  heads: 2
  head_dim: 32
  mlp_hidden: 144
  moe:
    experts: 8
    top_k: 2
    expert_hidden: 48
    shared_experts: 1
    dense_layers: 1
    route_scale: 1.0
    bias_rate: 0.001
    balance_weight: 0.0001
  mla:
    kv_rank: 512
    shared_key_dim: 64
    rope: false
  kda:
    conv_size: 4
  attention:
  - gqa
  last_attention: null
  kv_heads: null
  qk_norm: false
  rope_base: 10000.0
  tie_embeddings: false
  norm_eps: 1.0e-08
  init_std: 0.02
  backend: torch
  fp8: null
residual:
  name: block
  block_size: 4
  kernels: auto
  weighting: softmax
  query: learned
  key_norm: true
  heads: 1
  window: null
  logit_scale: 1.0
  query_lr_multiplier: 0.2
optim:
  name: muon
  lr: 0.008
  weight_decay: 0.1
  momentum: 0.95
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  clip_norm: 1.0
  qk_clip: null
  schedule: cosine
  warmup_steps: 40
  decay_fraction: 0.2
  min_lr_ratio: 0.1
parallel:
  tp: 1
  pp: 1
  vpp: 1
  ep: 1
  cp: 1
  schedule: auto
  block_cache: true
  cuts: null
  engine: megatron
  zero: null
  offload: none
data:
  paths:
  - runs/residuals/data/train
  weights: null
  phases: []
  val_paths:
  - runs/residuals/data/validation
  val_fraction: 0.01
  separate_documents: false
  skip_steps: []
  allow_changes: false
train:
  steps: 640
  stop_at: null
  global_batch: 16
  micro_batch: 16
  seq_len: 128
  dtype: auto
  recompute: none
  compile: null
  max_skipped_steps: 5
  spike_sigmas: null
run:
  dir: runs/residuals/residuals/block-slow-queries-seed2
  seed: 2
  device: auto
  share_gpus: false
  time_limit_minutes: null
  timeout_seconds: 600.0
  slow_timeout_seconds: 3600.0
log:
  every: 10
  peak_tflops: null
eval:
  every: 160
  batches: 32
diagnostics:
  every: 160
profile:
  steps: []
  ranks:
  - 0
checkpoint:
  every: 80
  keep: 1
  keep_every: 0
  background: true
  init_from: null
wandb:
  mode: disabled
  project: attnres
  entity: null
  name: null
