"""Each form of the depth read's two phases."""

from collections import namedtuple
from functools import partial

from attnres_train.kernels import fused, plain
from attnres_train.kernels.segment import Segment

Phases = namedtuple("Phases", ["read_blocks", "merge_and_norm", "segment"])

PLAIN = Phases(plain.read_blocks, plain.merge_and_norm, Segment)
FORMS = {
    "padded": Phases(fused.read_blocks, fused.merge_and_norm, fused.FusedSegment),
    "unpadded": Phases(partial(fused.read_blocks, is_unpadded=True), fused.merge_and_norm, fused.FusedSegment),
}
