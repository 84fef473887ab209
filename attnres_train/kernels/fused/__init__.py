"""The two phases of the depth read in Triton, with the signatures and results of `kernels.plain`."""

from attnres_train.kernels.fused.merge import merge_and_norm
from attnres_train.kernels.fused.read import read_blocks
from attnres_train.kernels.fused.segment import FusedSegment

__all__ = ["FusedSegment", "merge_and_norm", "read_blocks"]
