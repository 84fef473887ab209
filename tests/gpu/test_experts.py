"""The experts' products and the chunked loss against float64, with groups that are empty or end inside a tile.

Shapes: T tokens, K choices a token, H hidden, F an expert's width, E experts.
"""

from itertools import accumulate

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, silu

from attnres_parallel.ops.cross_entropy import chunked_cross_entropy_sum
from attnres_parallel.ops.linear import Linear
from attnres_parallel.ops.permutation import Permutation
from attnres_parallel.ops.wgrad import WgradQueue
from attnres_parallel.runtime.world import joined
from attnres_train.kernels.experts import products
from attnres_train.model.backend.fused_wgrad import AccumulatingGemm
from attnres_train.model.moe.fused_experts import FusedExperts
from gpu.helpers import assert_equals_float64, drawing, each_device, with_gradients
from small import assert_close

pytestmark = pytest.mark.usefixtures("bfloat16", "poisoned_memory")

# In bf16 up to four results in a row are rounded, each by 2^-9 on average. In float32 the order of summation decides.
TOLERANCES = {torch.bfloat16: 2**-7, torch.float32: 1e-5}
# Each expert's tokens, and then K, H and F.
SMALL = [([0, 37, 1, 0, 130, 0], 2, 72, 40), ([0, 0], 1, 16, 8)]
LARGE = [([0, 37, 1, 0, 2500, 3, 129, 1424, 2], 8, 1168, 528), ([1024, 1, 1023], 2, 2304, 1024)]
CASES = {"cpu": SMALL, "cuda": SMALL + LARGE}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES)


def ends_of(sizes, device):
    return torch.tensor(list(accumulate(sizes)), dtype=torch.int32, device=device)


@each_device
@each_dtype
@pytest.mark.parametrize("sizes", [[0, 37, 1, 0, 250, 3, 129, 0], [0] * 8])
def test_grouped_products(device, dtype, sizes):
    def exact(rows, weights):
        return torch.cat([part @ weight.T for part, weight in zip(rows.split(sizes), weights, strict=True)])

    draw = drawing(dtype, device)
    inputs = {"rows": draw(sum(sizes), 264), "weights": draw(len(sizes), 400, 264)}
    doutput = draw(sum(sizes), 400)
    torch.full_like(inputs["weights"], torch.nan)  # a freed block that shows if an empty group's result is not written
    tolerance = 2**-8 if dtype == torch.bfloat16 else 1e-5  # it is rounded once
    assert_equals_float64(lambda *x: Linear().grouped(*x, ends_of(sizes, device)), exact, inputs, doutput, tolerance)


def check_fused_experts(device, dtype, recomputes, sizes, K, H, F):
    draw, T, E = drawing(dtype, device), sum(sizes) // K, len(sizes)
    experts = torch.arange(E).repeat_interleave(torch.tensor(sizes))
    choices = experts[torch.randperm(T * K, generator=torch.Generator().manual_seed(0))].view(T, K).to(device)
    inputs = {"rows": draw(T, H), "weights": draw(T, K), "addend": draw(T, H)}
    inputs |= {"gate_up": draw(E, 2 * F, H) * H**-0.5, "down": draw(E, H, F) * F**-0.5}

    def fused(*tensors):
        return FusedExperts.apply(*tensors, Permutation.by(choices), ends_of(sizes, device), WgradQueue(), recomputes)

    def exact(rows, weights, output, gate_up, down):
        for expert in range(E):
            gate, up = (rows @ gate_up[expert].T).chunk(2, dim=1)
            output = output + (weights * (choices == expert)).sum(1, keepdim=True) * (silu(gate) * up @ down[expert].T)
        return output

    doutput = draw(T, H)
    found = assert_equals_float64(fused, exact, inputs, doutput, TOLERANCES[dtype])
    assert_close(with_gradients(fused, inputs, doutput), found, 0)


@each_device
@each_dtype
def test_fast_paths_fused_experts_is_right_and_repeats(device, dtype):
    for case in CASES[device]:
        for recomputes in (False, True) if device == "cuda" else (dtype == torch.bfloat16,):
            check_fused_experts(device, dtype, recomputes, *case)


@each_device
def test_the_check_notices_a_lost_tile(device, monkeypatch):
    monkeypatch.setattr(products, "_most_row_tiles", lambda pairs, experts, tile: pairs // tile["BM"])
    with pytest.raises(AssertionError, match="output"):
        check_fused_experts(device, torch.float32, False, *SMALL[0])


@each_device
@each_dtype
def test_fast_paths_fused_wgrad_adds_to_a_float32_sum(device, dtype):
    """One rounding to bf16 would be 200 times the tolerance."""
    if (device, dtype) == ("cpu", torch.bfloat16):
        pytest.skip("a CPU's bf16 products have no float32 result")
    draw = drawing(dtype, device)
    for sizes, _, H, F in CASES[device]:
        gradient, rows = draw(sum(sizes), F), draw(sum(sizes), H)
        sums = {"dense": draw(F, H).float(), "grouped": draw(len(sizes), F, H).float()}
        pairs = zip(gradient.double().split(sizes), rows.double().split(sizes), strict=True)
        parts = torch.stack([left.T @ right for left, right in pairs])
        expected = {"dense": sums["dense"] + parts.sum(0), "grouped": sums["grouped"] + parts}
        AccumulatingGemm().accumulate(sums["dense"], gradient, rows, None)
        AccumulatingGemm().accumulate(sums["grouped"], gradient, rows, ends_of(sizes, device))
        assert_close(sums, expected, 1e-5)


@each_device
@each_dtype
def test_fast_paths_chunked_loss(device, dtype):
    draw, T, H = drawing(dtype, device), 300, 264
    inputs = {"rows": draw(T, H), "head": draw(4096, H) * H**-0.5}
    labels, scale = torch.arange(-20, T - 20, device=device).clamp(min=-1) * 13, torch.full((), 1 / T, device=device)

    def chunked(rows, head):
        linear = Linear(default=AccumulatingGemm())
        return chunked_cross_entropy_sum(rows, head, labels, scale, linear, dist.new_group([0]), 128).objective

    def exact(rows, head):
        return cross_entropy(rows @ head.T, labels, ignore_index=-13, reduction="sum")

    with joined(scale.device, 60):
        assert_equals_float64(chunked, exact, inputs, scale, TOLERANCES[dtype])
