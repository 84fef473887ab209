"""AttnRes for models and trainers other than ours, on the same kernels."""
