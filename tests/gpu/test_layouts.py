"""`attnres verify` on NCCL ranks that share the GPU. That shows order and results, and nothing of speed."""

import pytest

from attnres_parallel.params import buckets
from attnres_parallel.runtime import groups
from gpu.helpers import slow_on_a_cpu, verify


@slow_on_a_cpu
@pytest.mark.parametrize(
    "keys",
    [
        "parallel.pp=4 parallel.vpp=2",
        "parallel.pp=2 parallel.schedule=1f1b model.tie_embeddings=true optim=adamw",
        "parallel.pp=2 parallel.vpp=2 parallel.tp=2 parallel.block_cache=false train.recompute=selective",
        "parallel.pp=2 parallel.schedule=zbv parallel.ep=2 train.recompute=full",
        "parallel.pp=4 parallel.schedule=zbv model.tie_embeddings=true",
        "parallel.tp=2 parallel.cp=2 parallel.ep=4 model.attention=[gqa,kda,mla] data.separate_documents=true",
    ],
)
def test_a_layout_equals_one_process(device, keys):
    verify(keys, device)


def use_small_buckets_and_nodes():
    buckets.FEWEST_ELEMENTS, groups.node_ranks = 1, lambda: 2


@slow_on_a_cpu
@pytest.mark.parametrize(
    "keys",
    [
        "",  # buckets under the first and last passes, and Muon's matrices in parts
        "parallel.pp=2 parallel.schedule=zbv",
        "parallel.ep=4",  # on two levels
        "parallel.ep=2 parallel.pp=2 parallel.vpp=2 train.recompute=full",
        "parallel.tp=2 parallel.cp=2",
        "parallel.cp=4 model.heads=2 model.attention=[gqa,kda,mla] data.separate_documents=true optim.qk_clip=1",
        "parallel.pp=4 parallel.vpp=2 residual=full",  # blocks that leave early
    ],
)
def test_each_overlap_equals_one_process(device, keys):
    verify(keys, device, before=use_small_buckets_and_nodes)


@slow_on_a_cpu
@pytest.mark.parametrize(
    "keys",
    [
        "parallel.pp=2 parallel.vpp=2 train.recompute=selective model.tie_embeddings=true",
        "parallel.pp=2 parallel.schedule=zbv parallel.tp=2 parallel.ep=2",
    ],
)
def test_fast_paths_equal_one_plain_process(device, keys):
    tiny = "model.layers=2 model.moe.experts=2 train.seq_len=8 train.micro_batch=1" if device == "cpu" else ""
    verify(f"train.fast_paths=[chunked_loss,fused_experts,fused_wgrad] {keys} {tiny}", device)
