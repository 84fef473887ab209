"""Python values between ranks."""

import torch

from attnres_train.training.job import join_job
from ranks import run_ranks
from small import small_config

TENSORS = [
    torch.arange(6).view(2, 3).T,
    torch.arange(4.0)[::4],
    torch.tensor(1.5, dtype=torch.bfloat16),
    torch.tensor([True, False]),
    torch.zeros(0, 3, dtype=torch.float64),
]


def sent_without_torchs_unpickler():
    torch.storage._load_from_bytes = None  # megatron-core 0.21 puts one there that torch 2.16 refuses
    with join_job([small_config()]) as job:
        sent = job.control.from_rank(1, TENSORS if job.control.rank else None)
        arrived = [sent, *job.control.gather_on_first_rank(TENSORS)]
    return [[(each.dtype, each.shape, each.tolist()) for each in tensors] for tensors in arrived]


def test_tensors_of_any_kind_arrive_whole():
    expected = [(each.dtype, each.shape, each.tolist()) for each in TENSORS]
    assert run_ranks(2, sent_without_torchs_unpickler)[0] == [expected] * 3
