"""`attnres verify` of each overlap, on four NCCL ranks that share the GPU. It shows nothing of their speed.

`python -m benchmarks.gpu_check.overlap` is the `attnres` command with small buckets, and with two ranks to a node.
"""

import sys
from unittest.mock import patch

import torch

from attnres_parallel import buckets, groups
from attnres_train import cli
from benchmarks.gpu_check.layouts import verify_all

LAYOUTS = [
    "",  # buckets under the first and last passes, and Muon's matrices in parts
    "parallel.pp=2 parallel.schedule=zbv",
    "parallel.ep=4",  # on two legs
    "parallel.ep=2 parallel.pp=2 parallel.vpp=2 train.recompute=full",
    "parallel.tp=2 parallel.cp=2",
    "parallel.cp=4 model.heads=2 model.attention=[gqa,kda,mla] data.separate_documents=true optim.qk_clip=1",
    "parallel.pp=4 parallel.vpp=2 residual=full",  # blocks that leave early
]


def check(device: torch.device) -> bool:
    return verify_all(LAYOUTS, device, "benchmarks.gpu_check.overlap")


if __name__ == "__main__":
    with patch.object(buckets, "FEWEST_ELEMENTS", 1), patch.object(groups, "node_ranks", lambda: 2):
        sys.exit(cli.main())
