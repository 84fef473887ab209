"""The experts' Triton kernels against float64, with groups that are empty or end inside a tile."""

import pytest
import torch

from attnres_train.kernels.experts import products
from benchmarks.gpu_check.fast_paths import SMALL_CASES, TOLERANCES, expert_errors

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.usefixtures("bfloat16", "poisoned_memory")
@pytest.mark.parametrize("case", SMALL_CASES, ids=["odd groups", "no tokens"])
@pytest.mark.parametrize(("dtype", "recomputes"), [(torch.float32, False), (torch.bfloat16, True)])
def test_output_and_gradients_are_right_and_repeat(case, dtype, recomputes):
    errors = expert_errors(case, dtype, DEVICE, recomputes)
    assert len(errors) == 6
    assert all(error <= TOLERANCES[dtype] for error in errors.values()), errors


@pytest.mark.usefixtures("poisoned_memory")
def test_the_check_notices_a_lost_tile(monkeypatch):
    monkeypatch.setattr(products, "_most_row_tiles", lambda pairs, experts, tile: pairs // tile["BM"])
    assert not expert_errors(SMALL_CASES[0], torch.float32, DEVICE)["output"] < 0.01
