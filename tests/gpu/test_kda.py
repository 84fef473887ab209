"""fla-core's KDA kernels in bf16. They take minutes to compile, so no other check uses them."""

import pytest
import torch

from attnres_train.kernels import delta_rule
from attnres_train.loading import load_config
from gpu.helpers import assert_equals_float64, documents_of, drawing, slow_on_a_cpu
from gpu.test_generation import assert_decodes_as_it_trains
from gpu.test_layouts import use_small_buckets_and_nodes

pytestmark = slow_on_a_cpu


def shape_of(size, device):
    """[sequences, positions, heads, width]. fla-core takes other kernels above 1,024 chunks of 64 over all heads."""
    config = load_config(["experiment=paper_48b"])
    trained = config.train.micro_batch, config.train.seq_len, config.model.heads, config.model.head_dim
    assert trained[0] * trained[1] // 64 * trained[2] > 1024
    return (2, 40, 2, 8) if device == "cpu" else {"paper_48b": trained, "short": (2, 300, 4, 128)}[size]


@pytest.mark.parametrize("size", ["paper_48b", "short"])
@pytest.mark.parametrize(("separate", "bound"), [(False, None), (True, None), (False, -5.0), (True, -5.0)])
def test_the_scan_and_the_convolution_equal_float64(device, size, separate, bound):
    B, S, N, D = shape_of(size, device)
    draw = drawing(torch.bfloat16, device)
    kernels, plain = (
        delta_rule.choose_delta_rule(torch.device(device), dtype, bound) for dtype in (torch.bfloat16, torch.float32)
    )
    documents = documents_of(B, S, device, length=S // 4 + 2) if separate else None

    def compare(name, inputs, doutput, tolerance):
        kernel, exact = getattr(kernels, name), getattr(plain, name)
        assert_equals_float64(
            lambda *x: kernel(*x, documents), lambda *x: exact(*x, documents), inputs, doutput, tolerance
        )

    torch.manual_seed(0)
    inputs = {name: draw(B, S, N, D) for name in ("q", "k", "v", "decay")}
    inputs |= {"beta": torch.rand(B, S, N, device=device), "log_rate": torch.rand(N, device=device)}
    inputs["bias"] = torch.rand(N * D, device=device) - 4
    compare("scan", inputs, draw(B, S, N, D), 2**-4)  # the state is rounded again in every chunk
    compare("convolve", {"rows": draw(B, S, N * D), "weight": draw(N * D, 4)}, draw(B, S, N * D), 2**-6)


def test_decoding_equals_the_forward_pass(device):
    assert_decodes_as_it_trains(device, "[kda,mla]", "bfloat16")


def test_four_ranks_that_share_two_heads_follow_one(run):
    keys = (
        "model.layers=3 model.heads=2 model.attention=[gqa,kda,mla] model.qk_norm=false optim.qk_clip=100 "
        "train.fast_paths=[fused_max_logit] train.compile=false train.global_batch=2 train.steps=4 optim.warmup_steps=2"
    )
    tiny = "model.head_dim=16 train.seq_len=16"
    alone, spread = (
        run(f"on{ranks}", f"{keys} parallel.cp={ranks} parallel.ep={ranks}", ranks, use_small_buckets_and_nodes, tiny)
        for ranks in (1, 4)
    )
    for name, tolerance in {"loss": 2e-3, "grad_norm": 5e-2}.items():
        assert [row[name] for row in spread] == pytest.approx([row[name] for row in alone], rel=tolerance)
