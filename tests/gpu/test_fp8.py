"""torch's FP8 products against float64, and a few steps of training against bf16."""

import pytest
import torch

from attnres_parallel.runtime.fusion import inductor, set_compiler
from fp8_products import LARGE_CASES, ROUNDING_TOLERANCE, SMALL_CASES, operands, products, reference
from gpu.helpers import graphs_on, losses_of, slow_on_a_cpu
from small import assert_close


@slow_on_a_cpu
def test_products_are_right_and_bit_equal_when_compiled(device):
    for case in SMALL_CASES + LARGE_CASES if device == "cuda" else SMALL_CASES[:1]:
        given = operands(case, torch.bfloat16, device)
        found = products(case, *given)
        # bf16 rounds the result by up to 2^-8, and fast sums are allowed as much again.
        assert_close(found, reference(case, *given, rounds=True), 2**-7)
        assert_close(found, reference(case, *given, rounds=False), ROUNDING_TOLERANCE)
        set_compiler(inductor)
        try:
            assert_close(products(case, *given), found, 0)
        finally:
            set_compiler(None)


@slow_on_a_cpu
@pytest.mark.parametrize("paths", ["[]", "[cuda_graphs] train.recompute=selective", "[cuda_graphs,fused_wgrad]"])
def test_a_run_follows_bf16(device, paths, run):
    expected = losses_of(run("bf16", "train.micro_batch=2 train.fast_paths=[]"))
    keys = f"train.micro_batch=2 model.fp8=current train.fast_paths={paths}"
    found = losses_of(run("fp8", keys, before=graphs_on(device)))
    assert found == pytest.approx(expected, rel=1e-2)
    assert found != expected  # equal losses are not FP8's
