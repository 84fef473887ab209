"""Softmax attention and its largest logits, against float64. Tensors are [positions, sequences, heads, width]."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from attnres_train.kernels.attention import attend, repeat_heads
from attnres_train.kernels.max_logit import fused_largest_logits
from attnres_train.model.attention.swa.module import SWA
from attnres_train.model.attention.swa.spec import SWAConfig
from gpu.helpers import assert_equals_float64, documents_of, drawing, each_device

TOLERANCE = 2**-6  # bf16 rounds by up to 2^-8, and a kernel rounds a few times on the way
HEADS = 4
POSITIONS = {"cuda": 300, "cpu": 20}
# The key heads, and the widths of keys and values.
SHAPES = {"gqa": (2, 128, 128), "one key head": (1, 128, 128), "mla": (HEADS, 192, 128), "swa": (2, 64, 64)}


def masked_scores(q, k, documents, window):
    numbers = documents.numbers if documents else q.new_zeros(q.shape[1], len(q))
    visible = (numbers.unsqueeze(1) == numbers.unsqueeze(2)).tril().triu(1 - window).unsqueeze(1)
    scores = torch.einsum("ibnd,jbnd->bnij", q, repeat_heads(k, HEADS)) * q.shape[-1] ** -0.5
    return scores.masked_fill(~visible, -torch.inf)


@each_device
@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize(("sequences", "separate"), [(1, False), (2, False), (2, True)])
def test_bf16_equals_float64(device, kind, sequences, separate):
    positions, (key_heads, key_width, value_width) = POSITIONS[device], SHAPES[kind]
    draw = partial(drawing(torch.bfloat16, device), positions, sequences)
    inputs = {"q": draw(HEADS, key_width), "k": draw(key_heads, key_width), "v": draw(key_heads, value_width)}
    documents = documents_of(sequences, positions, device) if separate else None
    window = positions // 3 if kind == "swa" else positions
    layer = SimpleNamespace(options=SWAConfig(window))
    kernel = partial(SWA.attend, layer) if kind == "swa" else attend

    def exact(q, k, v):
        weights = masked_scores(q, k, documents, window).softmax(-1)
        return torch.einsum("bnij,jbnd->ibnd", weights, repeat_heads(v, HEADS))

    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as trace:
        assert_equals_float64(lambda *qkv: kernel(*qkv, documents), exact, inputs, draw(HEADS, value_width), TOLERANCE)
    used = " ".join(event.name for event in trace.events() if "_attention" in event.name)
    assert "flash" in used or ("cudnn" in used and not separate), used


@each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("size", [1, 2000])
def test_the_largest_logits_of_fast_paths(device, dtype, separate, size):
    """They are about 4 and about 8,000. The kernels sum in float32, whatever the inputs are."""
    positions, draw = POSITIONS[device], drawing(dtype, device)
    documents = documents_of(2, positions, device) if separate else None
    for key_heads, width, _ in SHAPES.values():
        q, k = size * draw(positions, 2, HEADS, width), draw(positions, 2, key_heads, width)
        expected = masked_scores(q.double(), k.double(), documents, positions).amax((0, 2, 3))
        assert fused_largest_logits(q, k, documents).tolist() == pytest.approx(expected.tolist(), rel=1e-5)
