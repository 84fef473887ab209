"""A stack of sublayers on the fused depth kernels, on the plain form, and in float64 from the paper's equation."""

from functools import partial as bind

import pytest
import torch

from attnres_parallel.runtime.fusion import inductor, set_compiler
from attnres_train.kernels import plain
from depth_forms import FORMS, PLAIN
from gpu.helpers import with_gradients
from small import assert_close

EPS = 1e-6
# The plain form computes in float32 and rounds only what it hands on, so its error is what the dtype costs.
# The kernels also round the softmax weights, and the read that backward recovers from the output. Independent
# errors add in squares, so twice the error leaves room for three more roundings for each of the plain form's.
ALLOWED_RATIO = 2.0
FLOAT32_NOISE = 1e-5  # below this, order of summation and a GPU's approximate exp and rsqrt decide the ratio
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sublayer(normed, weight):
    """Cheap, and with few roundings of its own to hide the kernels' behind."""
    return torch.tanh(normed.roll(1, -1) * weight)


def paper_stack(block_size, embedding, queries, gains, weights):
    def norm(rows):
        return rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + EPS)

    def read(index):
        values = torch.stack(sources)
        return norm(((norm(values) @ queries[index]).softmax(0).unsqueeze(-1) * values).sum(0)) * gains[index]

    sources = [embedding]
    for index, weight in enumerate(weights):
        update = sublayer(read(index), weight)
        sources.append(sources.pop() + update if index % block_size else update)
    return read(-1)


def two_phase_stack(kernels, block_size, embedding, queries, gains, weights):
    """By segments, as the scheme runs it."""

    def segment(reads):
        own = queries[reads].unbind()
        return kernels.segment(own, [torch.ones_like(query) for query in own], gains[reads].unbind(), 1.0)

    blocks, count = [embedding], len(weights)
    for start in range(0, count, block_size):
        vectors = segment(slice(start, min(start + block_size, count)))
        mixes, lses, blocks = kernels.read_blocks(vectors.queries, blocks, EPS)
        update = partial = None
        for i, (mix, lse) in enumerate(zip(mixes, lses, strict=True)):
            normed, partial = vectors.merge_and_norm(i, mix, lse, update, partial, EPS, EPS)
            update = sublayer(normed, weights[start + i])
        blocks.append(update if partial is None else partial + update)
    vectors = segment(slice(count, None))
    (mix,), (lse,), _ = kernels.read_blocks(vectors.queries, blocks, EPS)
    return vectors.merge_and_norm(0, mix, lse, None, None, EPS, EPS)[0]


def check_stack(kernels, dtype, tokens, width, sublayers, block_size):
    generator = torch.Generator().manual_seed(0)

    def draw(rows, std=1.0, mean=0.0):
        return (mean + std * torch.randn(rows, width, generator=generator)).to(DEVICE, dtype)

    inputs = {"embedding": draw(tokens), "queries": draw(sublayers + 1, width**-0.5)}
    inputs |= {"gains": draw(sublayers + 1, 0.3, 1), "weights": draw(sublayers)}
    doutput = draw(tokens)
    exact = with_gradients(bind(paper_stack, block_size), {name: x.double() for name, x in inputs.items()}, doutput)
    by_plain = with_gradients(bind(two_phase_stack, PLAIN, block_size), inputs, doutput)
    set_compiler(inductor if DEVICE == "cuda" else None)
    try:
        found, again = (with_gradients(bind(two_phase_stack, kernels, block_size), inputs, doutput) for _ in range(2))
    finally:
        set_compiler(None)
    assert_close(again, found, 0)
    for name, wanted in exact.items():
        error, usual = (float((form[name] - wanted).norm() / wanted.norm()) for form in (found, by_plain))
        assert error <= max(ALLOWED_RATIO * usual, FLOAT32_NOISE), f"{name} is off by {error:.1e}, against {usual:.1e}"


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("dtype", "tokens", "width", "sublayers", "block_size"),
    [
        (torch.bfloat16, 2001, 2304, 14, 6),
        (torch.bfloat16, 2001, 7168, 6, 3),
        (torch.bfloat16, 601, 1168, 20, 1),  # 21 sources
        (torch.bfloat16, 601, 1001, 20, 18),  # 18 reads, unaligned rows
        (torch.float32, 2001, 256, 20, 3),
    ],
)
def test_a_stack_is_accurate_and_repeats(form, dtype, tokens, width, sublayers, block_size):
    check_stack(FORMS[form], dtype, tokens, width, sublayers, block_size)


@pytest.mark.usefixtures("bfloat16")
@pytest.mark.parametrize("form", ["padded", pytest.param("unpadded", marks=pytest.mark.slow)])
def test_a_small_stack_passes_and_a_wrong_one_fails(form):
    check_stack(FORMS[form], torch.bfloat16, 6, 300, 5, 3)
    wrong = FORMS[form]._replace(read_blocks=lambda queries, *rest: plain.read_blocks(1.1 * queries, *rest))
    with pytest.raises(AssertionError, match="is off by"):
        check_stack(wrong, torch.bfloat16, 6, 300, 5, 3)
