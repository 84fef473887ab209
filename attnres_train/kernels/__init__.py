"""Kernels in PyTorch and Triton: the depth read, attention, the delta rule, FP8 and the experts."""
