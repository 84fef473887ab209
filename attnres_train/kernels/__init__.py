"""The two phases of the depth read, in plain PyTorch and in Triton."""
