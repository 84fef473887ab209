"""FP8 through torch's scaled products. A CPU multiplies the operands that a GPU would, in float32."""

from itertools import accumulate

import pytest
import torch

from attnres_parallel.runtime.errors import InputError
from attnres_parallel.runtime.fusion import inductor, set_compiler
from attnres_train.kernels.fp8 import Rounded, multiply, pad_groups, round_rows
from attnres_train.model.backend.scaled import ScaledAccumulatingGemm, ScaledGemm
from attnres_train.training.device import require_backend
from attnres_train.training.engine import Engine
from attnres_train.training.job import join_job
from fp8_products import LARGE_CASES, ROUNDING_TOLERANCE, SMALL_CASES, Case, operands, products, reference
from ranks import run_ranks
from simulated_graphs import simulate_graphs
from small import (
    assert_close,
    engine_for,
    gradients_of,
    metrics_of,
    own_rows,
    perturb,
    random_batch,
    small_config,
)
from tracing import traced

CPU, META = torch.device("cpu"), torch.device("meta")
SHAPE = (
    "model.layers=2 model.head_dim=16 model.mlp_hidden=96 model.moe.expert_hidden=48 model.moe.experts=4 "
    "model.mla.kv_rank=16 model.mla.shared_key_dim=16 train.micro_batch=2 train.fast_paths=[]"
)
FP8 = f"{SHAPE} model.fp8=current"


@pytest.mark.parametrize("case", SMALL_CASES, ids=str)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
def test_products_are_those_of_the_rounded_operands(case, dtype, tolerance):
    given = operands(case, dtype, CPU)
    found = products(case, *given)
    assert {each.dtype for each in found.values()} == {dtype}
    assert_close(found, reference(case, *given, rounds=True), tolerance)
    assert_close(found, reference(case, *given, rounds=False), ROUNDING_TOLERANCE)


@pytest.mark.parametrize("counts", [[0, 37, 1, 0, 16, 15, 0], [1] * 5, [17, 17], [32, 0, 0], [16]], ids=str)
def test_padded_groups_are_aligned_and_never_empty(counts):
    ends = torch.tensor(list(accumulate(counts)), dtype=torch.int32)
    sources, padded_ends = pad_groups(torch.empty(sum(counts), 16), ends)
    *groups, rest = sources.tensor_split(padded_ends.tolist())
    assert padded_ends[-1] <= len(sources) and (rest == -1).all()
    for group, own in zip(groups, torch.arange(sum(counts)).split(counts), strict=True):
        assert len(group) in range(16, len(own) + 17, 16)
        assert group.tolist() == own.tolist() + [-1] * (len(group) - len(own))


@pytest.mark.parametrize("case", SMALL_CASES + LARGE_CASES[:2], ids=str)
def test_the_gpus_calls_pass_torchs_checks(case):
    """Meta tensors take the GPU's branch, and have no values that the host could read."""
    given = operands(case, torch.bfloat16, META)
    shapes = [each.shape for each in products(case, *given).values()]
    assert shapes == [given[2].shape, given[0].shape, given[1].shape]


@pytest.mark.parametrize("ends", [None, torch.empty(2, dtype=torch.int32, device=META)])
def test_those_checks_see_a_wrong_layout_or_scale(ends):
    good = round_rows(torch.empty(32, 32, device=META))
    for bad in (Rounded(good.values.T, good.scales), Rounded(good.values, good.scales[:16])):
        with pytest.raises(RuntimeError, match=r"major|scal"):
            multiply(good, bad, ends, torch.bfloat16)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_row_of_zeros_stays_zero_and_a_bad_value_is_not_hidden(value):
    rows = torch.ones(16, 16)
    rows[0], rows[1, 3] = 0, value
    output = ScaledGemm().forward(rows, torch.ones(16, 16), None)
    assert (output[0] == 0).all() and output[1].isnan().all() and (output[2:] == 16).all()


def test_fused_wgrad_sums_the_unrounded_operands():
    case = SMALL_CASES[1]
    rows, weights, gradient = operands(case, torch.float32, CPU)
    total, ends = torch.zeros_like(weights), torch.tensor(list(accumulate(case.tokens)), dtype=torch.int32)
    ScaledAccumulatingGemm().accumulate(total, gradient, rows, ends)
    assert_close({0: total}, {0: reference(case, rows, weights, gradient, rounds=False)["weights"]}, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [traced, inductor])
def test_compiled_rounding_is_bit_equal_and_serves_any_number_of_routed_rows(compiler):
    def compare(case):
        given = operands(case, torch.bfloat16, CPU)
        expected = products(case, *given)
        set_compiler(compiler)
        try:
            assert_close(products(case, *given), expected, 0)
        finally:
            set_compiler(None)

    for case in SMALL_CASES[:2]:
        compare(case)
    with torch.compiler.set_stance("fail_on_recompile"):
        compare(Case([5, 0, 0, 90, 1, 2, 3, 100], 48, 80))


def weights_in_fp8(config):
    with engine_for(config) as engine:
        named = engine.model.stages.named_parameters()
        return {
            name.rpartition(".")[2]
            for name, each in named
            if isinstance(engine.model.backend.linear.gemm(each), ScaledGemm)
        }


def test_only_the_sublayers_matrices_are_in_fp8():
    config = small_config(f"{FP8} model.attention=[kda,gqa] residual=full_input_query")
    assert run_ranks(1, weights_in_fp8, config)[0] == {"qkv", "out", "down", "decay_up", "gate", "gate_up"}


def gradients_for_each(configs):
    found = []
    with join_job(configs) as job:
        for config in configs:
            engine = Engine(config, *job.begin(config))
            engine.initialise()
            perturb(engine)
            engine.compute_gradients(own_rows(engine, random_batch(config)))
            found.append(gradients_of(engine))
    return found


def test_layouts_and_recomputation_agree():
    def gradients(world, *cases):
        configs = [small_config(f"{FP8} model.attention=[gqa,mla] model.moe.top_k=4 {case}") for case in cases]
        by_case = run_ranks(world, gradients_for_each, configs)[0]
        return [torch.cat([by_name[name].flatten() for name in sorted(by_name)]) for by_name in by_case]

    expected, unrounded, selective, full = gradients(
        1, "", "model.fp8=null", "train.recompute=selective", "train.recompute=full"
    )
    rounding = (expected - unrounded).norm()
    assert torch.equal(selective, expected)
    # Another order of summation can tip a value over to the next FP8 number, and with it the rest of its sequence.
    for found in [full, *gradients(2, "parallel.tp=2", "parallel.ep=2", "parallel.pp=2 parallel.schedule=zbv")]:
        assert (found - expected).norm() < rounding / 2


def test_a_run_follows_bf16_and_resumes_bit_for_bit_also_with_graphs(train, tmp_path):
    common = "train.dtype=bfloat16 train.global_batch=8 train.micro_batch=8 train.steps=9 optim.lr=0.01 eval.batches=1"
    assert "FP8" not in train(1, f"{SHAPE} {common}", name="bf16").stdout
    assert "FP8 (emulated on the CPU): all products" in train(1, f"{FP8} {common}", name="fp8").stdout
    train(1, f"{FP8} {common} train.stop_at=6", name="resumed")
    train(1, f"{FP8} {common} train.fast_paths=[cuda_graphs]", name="resumed", before=simulate_graphs)
    bf16, fp8, resumed = (
        [row[name] for row in metrics_of(tmp_path / run) for name in ("loss", "val_loss") if name in row]
        for run in ("bf16", "fp8", "resumed")
    )
    assert resumed == fp8 != bf16
    assert fp8 == pytest.approx(bf16, rel=1e-2)
    assert fp8[-1] < 0.8 * fp8[0]


@pytest.mark.slow
def test_deepspeed_gives_the_same_gradients():
    configs = [small_config(f"{FP8} {keys}") for keys in ("", "parallel.engine=deepspeed")]
    assert_close(*run_ranks(2, gradients_for_each, configs)[0], 1e-6)


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ("model.fp8=delayed", "needs model.backend=te. Set that too, or model.fp8=current"),
        ("model.hidden=40", "model.hidden=40 must be a multiple of 16, for model.fp8"),
        ("train.seq_len=12", "train.seq_len=12 must be a multiple of 16"),
        ("train.fast_paths=[fused_experts]", "fused_experts, which does not work with model.fp8=current"),
        ("parallel.engine=deepspeed parallel.zero=3", "would undo parallel.zero=3"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(overrides, complaint):
    with pytest.raises(InputError, match=complaint):
        small_config(f"{FP8} {overrides}").layout(1)


@pytest.mark.parametrize(
    ("capability", "overrides", "complaint"),
    [
        ((9, 0), "", None),
        ((8, 9), "model.moe.experts=0", None),
        ((8, 0), "model.moe.experts=0", "needs an Ada or newer GPU, but this card has compute capability 8.0"),
        ((8, 9), "", "with experts needs a Hopper GPU"),
        ((10, 0), "", "with experts needs a Hopper GPU"),
        ((9, 0), "train.dtype=float32", "Set train.dtype=bfloat16"),
    ],
)
def test_a_gpu_without_the_kernels_is_refused(capability, overrides, complaint, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "this card")
    config, gpu = small_config(f"{FP8} {overrides}"), torch.device("cuda")
    if complaint is None:
        require_backend(config, gpu)
        return
    with pytest.raises(InputError, match=complaint):
        require_backend(config, gpu)
