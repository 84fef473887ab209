"""`fused_max_logit` against the reference's float64 scores. Tensors are [positions, sequences, heads, width]."""

import math

import pytest
import torch

import reference
from attnres_train.kernels import max_logit
from attnres_train.kernels.attention import repeat_heads
from attnres_train.kernels.documents import Documents
from attnres_train.model.attention import softmax
from ranks import run_ranks
from small import engine_for, own_rows, random_batch, small_config

CPU = torch.device("cpu")
CLIPPED = "model.attention=[gqa,mla] model.qk_norm=false optim.qk_clip=100"


def exact(q, k, starts):
    found, k = [], repeat_heads(k, q.shape[2])
    reference.softmax_heads(*(list(part.double().permute(2, 1, 0, 3)) for part in (q, k, k)), starts.cumsum(1), found)
    return found


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("key_heads", "width", "size"), [(2, 16, 1.0), (4, 24, 1e-3), (1, 8, 1e4)])
def test_the_largest_logit_that_the_mask_lets_through(key_heads, width, size, dtype, separate):
    torch.manual_seed(0)
    q, k = (size * torch.randn(70, 2, 4, width)).to(dtype), torch.randn(70, 2, key_heads, width).to(dtype)
    k[50] = 9 * q[3, :, :: 4 // key_heads] / size  # the largest product of all, with a later key
    k[5] = 7 * q[60, :, :: 4 // key_heads] / size  # and the next, with a key of another document
    starts = (torch.arange(140).view(2, 70) % 31 == 13) & separate
    found = max_logit.fused_largest_logits(q, k, Documents.starting_at(starts, CPU) if separate else None)
    assert found.dtype == torch.float32
    assert found.tolist() == pytest.approx(exact(q, k, starts), rel=1e-6)


def test_equal_keys_cost_at_most_the_log_of_their_number_over_the_factor(monkeypatch):
    q, k = torch.full((64, 1, 1, 16), -0.125), torch.ones(64, 1, 1, 16)
    assert max_logit.fused_largest_logits(q, k, None).item() == -0.5
    monkeypatch.setattr(max_logit, "CPU_FACTOR", max_logit.GPU_FACTOR)
    assert max_logit.fused_largest_logits(q, k, None).item() == pytest.approx(-0.5 + math.log(64) / 2**16, abs=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_calls_into_a_gpus_kernels_have_the_right_shapes(dtype):
    q, k = (torch.empty(20, 3, heads, 24, dtype=dtype, device="meta") for heads in (4, 2))
    assert max_logit._largest_lse(q, k, 1.0, "cuda").shape == (4,)
    bounds = torch.empty(4, dtype=torch.int32, device="meta")
    assert max_logit._largest_packed_lse(q[:, 0], k[:, 0], 1.0, bounds, 9).shape == (4,)


def largest_logit_by_each_path():
    found = []
    for paths, unused in [("fused_max_logit", "largest_logits"), ("", "fused_largest_logits")]:
        config = small_config(f"{CLIPPED} train.fast_paths=[{paths}]")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(softmax, unused, None)
            with engine_for(config) as engine:
                found.append(
                    engine.compute_gradients(own_rows(engine, random_batch(config))).metrics["max_attention_logit"]
                )
    return found


def test_the_key_chooses_the_form():
    ((fused, plain),) = run_ranks(1, largest_logit_by_each_path)
    assert fused == pytest.approx(plain, rel=1e-6)
