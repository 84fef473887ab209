"""Every form of the two phases against one float64 softmax over all sources: on CUDA, else interpreted.

Shapes: T tokens, D width, N finished blocks, S reads.
"""

from collections.abc import Callable
from functools import partial as bind

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attnres_parallel.runtime.fusion import set_compiler
from attnres_train.kernels import fused, plain
from attnres_train.kernels.fused import inputs as fused_inputs
from attnres_train.kernels.segment import Segment
from depth_forms import FORMS, PLAIN, Phases
from tracing import traced

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EPS = 1e-2  # large, so that a misplaced one shows
TOLERANCE = 1e-5  # about a hundred float32 roundings

Named = dict[str, Tensor]
# The interpreter takes minutes over the unpadded kernels, so by default they have one test of their own.
FUSED = [pytest.param(form, id=name, marks=[pytest.mark.slow] * (name == "unpadded")) for name, form in FORMS.items()]
all_forms = pytest.mark.parametrize("kernels", [pytest.param(PLAIN, id="plain"), *FUSED])
fused_forms = pytest.mark.parametrize("kernels", FUSED)
# The interpreter's NumPy warns of exponentials that overflow, also where the result is masked or meant.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered in exp:RuntimeWarning")


def draw(T: int = 5, D: int = 77, N: int = 3, S: int = 4) -> Named:
    torch.manual_seed(0)
    drawn = {"queries": torch.randn(S, D) / D**0.5, "gains": 1 + 0.3 * torch.randn(S, D)}
    for name in [f"block{i}" for i in range(N)] + [f"update{i}" for i in range(1, S)]:
        drawn[name] = torch.randn(T, D) * (0.3 + 2 * torch.rand(T, 1))
    return {name: tensor.to(DEVICE) for name, tensor in drawn.items()}


def starting(prefix: str, tensors: Named) -> list[Tensor]:
    return [tensor for name, tensor in tensors.items() if name.startswith(prefix)]


def paper_segment(x: Named) -> Named:
    def norm(rows: Tensor) -> Tensor:
        return rows / (rows.square().mean(-1, keepdim=True) + EPS).sqrt()

    def read(query: Tensor, sources: list[Tensor]) -> tuple[Tensor, Tensor]:
        values = torch.stack(sources)
        logits = norm(values) @ query
        return (logits.softmax(0).unsqueeze(-1) * values).sum(0), logits.logsumexp(0)

    blocks, updates = starting("block", x), starting("update", x)
    out = {f"passed{i}": block for i, block in enumerate(blocks)}
    for i, (query, gain) in enumerate(zip(x["queries"], x["gains"], strict=True)):
        out[f"mix{i}"], out[f"lse{i}"] = read(query, blocks)
        if i:
            out[f"partial{i}"] = sum(updates[:i])
        out[f"normed{i}"] = norm(read(query, [*blocks, out[f"partial{i}"]] if i else blocks)[0]) * gain
    return out


def two_phase_segment(kernels: Phases, x: Named) -> Named:
    mixes, lses, blocks = kernels.read_blocks(x["queries"], starting("block", x), EPS)
    out, partial = {f"passed{i}": block for i, block in enumerate(blocks)}, None
    for i, (mix, lse, query, gain) in enumerate(zip(mixes, lses, x["queries"], x["gains"], strict=True)):
        normed, partial = kernels.merge_and_norm(mix, lse, query, gain, x.get(f"update{i}"), partial, EPS)
        out |= {f"mix{i}": mix, f"lse{i}": lse, f"normed{i}": normed}
        if partial is not None:
            out[f"partial{i}"] = partial
    return out


def compare(
    segment: Callable[[Named], Named],
    drawn: Named,
    *,
    used: tuple[str, ...] = ("",),
    frozen: tuple[str, ...] = (),
    layout: Callable[[Tensor], Tensor] = torch.clone,
    grad_layout: Callable[[Tensor], Tensor] = torch.clone,
    tolerance: float = TOLERANCE,
    reference: Callable[[Named], Named] = paper_segment,
) -> None:
    """Check every output, and every gradient that comes from the outputs whose names start as in `used`."""
    x = {name: layout(t).detach().requires_grad_(not name.startswith(frozen)) for name, t in drawn.items()}
    x64 = {name: t.detach().double().requires_grad_(t.requires_grad) for name, t in x.items()}
    got, want = segment(x), reference(x64)
    assert got.keys() == want.keys()
    for name, output in got.items():
        assert output.dtype == (torch.float32 if name.startswith("lse") else drawn["block0"].dtype), name
        assert output.requires_grad == want[name].requires_grad, name

    names = [name for name in want if name.startswith(used) and want[name].requires_grad]
    grads = [grad_layout(torch.randn_like(got[name])) for name in names]
    given = [*x.values(), *grads]
    before = [tensor.detach().clone() for tensor in given]
    torch.autograd.backward([want[name] for name in names], [grad.double() for grad in grads])
    torch.autograd.backward([got[name] for name in names], grads)
    assert all(map(torch.equal, given, before)), "an input or an incoming gradient was overwritten"

    for results, leaves in [(got, x), (want, x64)]:
        results |= {f"d{name}": torch.zeros_like(t) if t.grad is None else t.grad for name, t in leaves.items()}
    for name, expected in want.items():
        assert got[name].shape == expected.shape, name
        error, size = (got[name].double() - expected).norm().item(), expected.norm().item()
        assert error <= tolerance * size, f"{name}: error {error:.2e} in a tensor of norm {size:.2e}"


@all_forms
@pytest.mark.parametrize(
    ("T", "D", "N", "S"),
    [
        (7, 64, 1, 2),
        (1, 5, 2, 3),
        (9, 131, 5, 1),
        (3, 1168, 9, 6),
        (1, 7168, 3, 2),
        (2, 24, 16, 16),
        (2, 71, 17, 3),
        (3, 20, 129, 1),
        (2, 19, 4, 33),
        (2, 67, 35, 18),
        (0, 8, 18, 3),
    ],
)
def test_sizes(kernels: Phases, T: int, D: int, N: int, S: int) -> None:
    compare(bind(two_phase_segment, kernels), draw(T, D, N, S))


@all_forms
@pytest.mark.parametrize("N", [3, 19])
@pytest.mark.parametrize(
    "used",
    [("normed",), ("normed2", "passed1", "passed17"), ("mix1",), ("lse2",), ("passed2",), ("partial2",)],
    ids="+".join,
)
def test_unused_outputs(kernels: Phases, N: int, used: tuple[str, ...]) -> None:
    compare(bind(two_phase_segment, kernels), draw(T=2, N=N), used=used)


@all_forms
@pytest.mark.parametrize("frozen", [("block1", "update1"), ("queries", "gains"), ("block", "update")], ids="+".join)
def test_frozen_inputs(kernels: Phases, frozen: tuple[str, ...]) -> None:
    compare(bind(two_phase_segment, kernels), draw(), frozen=frozen)


def strided(tensor: Tensor) -> Tensor:
    return torch.stack([tensor, -tensor], -1)[..., 0]


def at_odd_offset(tensor: Tensor) -> Tensor:
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


def expanded(tensor: Tensor) -> Tensor:
    return tensor[:1].expand_as(tensor)


@all_forms
@pytest.mark.parametrize("layout", [strided, at_odd_offset, expanded])
def test_memory_layouts(kernels: Phases, layout: Callable[[Tensor], Tensor]) -> None:
    compare(bind(two_phase_segment, kernels), draw(D=80), layout=layout)
    compare(bind(two_phase_segment, kernels), draw(D=80), grad_layout=layout, used=("normed", "partial3"))
    compare(bind(two_phase_segment, kernels), draw(D=80), grad_layout=layout, used=("mix", "lse", "passed"))


def test_only_what_a_gpu_cannot_load_is_copied() -> None:
    """The interpreter loads from any address, so no comparison there would see a misaligned pointer."""
    rows = draw()["block0"]
    assert fused_inputs.dense(rows) is rows
    assert fused_inputs.dense(at_odd_offset(rows)).data_ptr() % 16 == 0


@all_forms
def test_a_fresh_model_with_zero_gains_and_rows(kernels: Phases) -> None:
    drawn = draw()
    for zeros in [drawn["queries"], drawn["gains"][:, ::3], drawn["block1"][2], drawn["update1"]]:
        zeros.zero_()
    compare(bind(two_phase_segment, kernels), drawn)


@all_forms
@pytest.mark.parametrize("N", [3, 19])
@pytest.mark.parametrize("logit", [200.0, -200.0])
def test_logits_whose_exponential_overflows(kernels: Phases, N: int, logit: float) -> None:
    """All logits are near `logit`, so the weights are not saturated and every gradient still matters."""
    drawn = draw(N=N)
    for rows in starting("block", drawn) + starting("update", drawn):
        rows[:, 0] = rows[:, 1:].norm(dim=-1)  # half of the row's square, so sqrt(D / 2) once normalised
    drawn["queries"][:, 0] = logit / (rows.shape[1] / 2) ** 0.5
    assert all(lse.abs().min() > 150 for lse in starting("lse", paper_segment(drawn)))
    # The rounding error of a logit, which grows with its size, is the relative error of a weight.
    tolerance = 16 * torch.finfo(torch.float32).eps * abs(logit)
    compare(bind(two_phase_segment, kernels), drawn, tolerance=tolerance)


@all_forms
def test_recomputation(kernels: Phases) -> None:
    compare(lambda x: checkpoint(two_phase_segment, kernels, x, use_reentrant=False), draw(T=2, N=18))


def folded_segment(kind: type[Segment], x: Named) -> Named:
    """As the scheme runs it. Queries and gains are rows of `x`, and so are the key gains, in reverse order."""
    segment = kind(x["queries"].unbind(), x["gains"].flip(0).unbind(), x["gains"].unbind(), 0.7)
    read_blocks = fused.read_blocks if kind is fused.FusedSegment else plain.read_blocks
    mixes, lses, blocks = read_blocks(segment.queries, starting("block", x), EPS)
    out, partial = {f"passed{i}": block for i, block in enumerate(blocks)}, None
    for i, (mix, lse) in enumerate(zip(mixes, lses, strict=True)):
        normed, partial = segment.merge_and_norm(i, mix, lse, x.get(f"update{i}"), partial, EPS, EPS)
        out |= {f"mix{i}": mix, f"lse{i}": lse, f"normed{i}": normed}
        if partial is not None:
            out[f"partial{i}"] = partial
    return out


@pytest.mark.parametrize("kind", [Segment, fused.FusedSegment])
@pytest.mark.parametrize("used", ["", "normed1", "mix2"])
@pytest.mark.usefixtures("poisoned_memory")  # a sum that no read wrote must not count
def test_a_segment_folds_its_queries(kind: type[Segment], used: str) -> None:
    def paper(x: Named) -> Named:
        return paper_segment(x | {"queries": 0.7 * x["queries"] * x["gains"].flip(0)})

    compare(bind(checkpoint, folded_segment, kind, use_reentrant=False), draw(S=3), used=(used,), reference=paper)


@fused_forms
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_takes_a_segment_as_one_graph(kernels: Phases, backend: str) -> None:
    compiled = torch.compile(two_phase_segment, fullgraph=True, backend=backend)
    compare(bind(compiled, kernels), draw(T=2, S=3), used=("normed", "passed1", "partial2"))


@all_forms
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_equals_training(kernels: Phases, mode: Callable) -> None:
    x = {name: tensor.requires_grad_() for name, tensor in draw().items()}
    with mode():
        got = two_phase_segment(kernels, x)
    torch.testing.assert_close(got, two_phase_segment(kernels, x), rtol=0, atol=0)


@pytest.mark.parametrize(("N", "S"), [(3, 4), (35, 18)])
def test_backward_keeps_only_blocks_partial_sums_and_sublayer_inputs(N: int, S: int) -> None:
    T, D = 2, 700
    x = {name: tensor.requires_grad_() for name, tensor in draw(T, D, N, S).items()}
    x["block1"] = strided(x["block1"])  # its contiguous copy must not be kept
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = two_phase_segment(FORMS["padded"], x)
    allowed = [
        x["queries"],
        x["gains"],
        *starting("block", x),
        *starting("partial", out),
        *starting("normed", out),
    ]
    large = {t.untyped_storage().data_ptr() for t in saved if t.numel() >= T * D or t.shape[-1] == D}
    assert large == {t.untyped_storage().data_ptr() for t in allowed}


@all_forms
@pytest.mark.usefixtures("bfloat16")
@pytest.mark.parametrize(("N", "S"), [(3, 4), (35, 2)])
def test_bfloat16(kernels: Phases, N: int, S: int) -> None:
    drawn = {name: tensor.bfloat16() for name, tensor in draw(T=7, D=300, N=N, S=S).items()}
    drawn["gains"][:, ::7] = 0
    compare(bind(two_phase_segment, kernels), drawn, tolerance=torch.finfo(torch.bfloat16).eps)


@pytest.mark.slow
@pytest.mark.usefixtures("bfloat16", "poisoned_memory")
@pytest.mark.parametrize(
    ("dtype", "D", "N", "S"), [(torch.float32, 19, 17, 2), (torch.float32, 24, 2, 9), (torch.bfloat16, 1168, 3, 6)]
)
def test_the_unpadded_form(dtype: torch.dtype, D: int, N: int, S: int) -> None:
    drawn = {name: tensor.to(dtype) for name, tensor in draw(2, D, N, S).items()}
    compare(bind(two_phase_segment, FORMS["unpadded"]), drawn, tolerance=max(TOLERANCE, torch.finfo(dtype).eps))


def test_the_compiled_plain_form_serves_any_number_of_tokens() -> None:
    """As in generation, whose prompts come in all sizes."""

    def read(T: int) -> None:
        x = draw(T=T, N=2, S=2)
        mixes, _, _ = plain.read_blocks(x["queries"], starting("block", x), EPS)
        torch.testing.assert_close(mixes[1], paper_segment(x)["mix1"])

    set_compiler(traced, sizes_vary=True)
    try:
        read(7)
        with torch.compiler.set_stance("fail_on_recompile"):
            read(11)
    finally:
        set_compiler(None)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("block0", Tensor.double, r"blocks\[0\] is torch.float64, but .* residual.kernels=torch"),
        ("block0", lambda t: t[None], r"must be \[tokens, width\]"),
        ("block1", lambda t: t[1:], r"blocks\[1\] is \[4, 77\] .* must be \[5, 77\]"),
        ("block2", lambda t: t.to("meta"), r"blocks\[2\] .* on meta"),
        ("queries", Tensor.bfloat16, "queries .* torch.bfloat16 .* must be .* torch.float32"),
        ("queries", lambda t: t[0], r"must be \[reads, width\]"),
        ("gains", lambda t: t[:, 1:], r"gain is \[76\]"),
        ("update2", Tensor.bfloat16, "update .* torch.bfloat16"),
        ("update2", lambda t: None, "partial was given without an update"),
    ],
)
def test_bad_input(name: str, spoil: Callable, message: str) -> None:
    drawn = draw()
    with pytest.raises(ValueError, match=message):
        two_phase_segment(FORMS["padded"], drawn | {name: spoil(drawn[name])})


@pytest.mark.parametrize(
    ("interpret", "dtype", "message"),
    [("0", torch.float32, "need a GPU"), ("1", torch.bfloat16, "interpreter")],
)
def test_what_a_cpu_cannot_run_is_refused(
    interpret: str, dtype: torch.dtype, message: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with pytest.raises(ValueError, match=message):
        fused.read_blocks(torch.ones(1, 8, dtype=dtype), [torch.ones(2, 8, dtype=dtype)], EPS)
