"""A quick stand-in for Inductor."""

from functools import cache

import torch


@cache
def traced(chain):
    """Inductor's decompositions and its split into forward and backward, without the minutes of code generation."""
    return torch.compile(chain, fullgraph=True, dynamic=False, backend="aot_eager_decomp_partition")
