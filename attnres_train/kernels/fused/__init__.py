"""The two phases of the depth read in Triton, with the signatures and results of `kernels.plain`.

Under torch.compile, Dynamo takes each function as one node, since it cannot follow gradients that are None.
AOTAutograd then traces through them, down to the operators that launch the kernels.
"""

from attnres_train.kernels.fused.merge import merge_and_norm
from attnres_train.kernels.fused.read import read_blocks

__all__ = ["merge_and_norm", "read_blocks"]
