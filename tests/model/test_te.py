"""The Transformer Engine back end against float64 and against torch's. It needs the package and a GPU."""

import json
from importlib.util import find_spec
from itertools import accumulate

import pytest
import torch
from safetensors.torch import load_file

from attnres_parallel.params.sharding import LogicalTensor, ParameterStore
from attnres_parallel.roles import Role
from attnres_train.kernels.attention import attend
from attnres_train.kernels.documents import Documents
from attnres_train.model.backend.choice import make_backend
from attnres_train.training.job import join_job
from ranks import run_command, run_ranks
from small import assert_close, metrics_of, noise, random_batch, small_config, step_of

pytestmark = [
    pytest.mark.skipif(not find_spec("transformer_engine"), reason="Transformer Engine is not installed"),
    pytest.mark.skipif(not torch.cuda.is_available(), reason="Transformer Engine needs a GPU"),
]

DEVICE = "cuda"
# Every token takes every expert, or rounding could change a choice.
SHAPE = (
    "model.hidden=256 model.head_dim=64 model.mlp_hidden=384 model.moe.expert_hidden=144 model.moe.experts=4 "
    "model.moe.top_k=4 model.attention=[gqa,mla] model.mla.kv_rank=48 model.mla.shared_key_dim=64 model.init_std=0.02 "
    f"train.seq_len=128 train.micro_batch=2 run.device={DEVICE} run.share_gpus=true train.compile=false"
)
TE = f"{SHAPE} model.backend=te train.dtype=bfloat16"
# bf16 rounds the result once. E4M3 rounds each operand by about 2.7% (root mean square), and E5M2 by 5.4%.
TOLERANCES = {"null": 2**-8, "current": 0.08, "delayed": 0.08, "block": 0.08}


def products(config, sizes):
    """For each of two steps: the output and both gradients, as found and in float64."""
    with join_job([config]) as job:
        store, backend = (
            ParameterStore(job.begin(config)[1], torch.bfloat16),
            make_backend(config.model, frozenset(), False),
        )
        parts = [LogicalTensor(f"w{i}", (144, 256), None) for i in range(len(sizes))]
        weight = store.declare(parts, Role.MATRIX, 0, experts=len(sizes) * (len(sizes) > 1))
        backend.adopt(store)
        steps = []
        for step in range(2):  # delayed scaling has a history in the second, whose weights differ
            shapes = {"rows": (sum(sizes), 256), "weight": weight.shape, "gradient": (sum(sizes), 144)}
            rows, weight.data, gradient = (
                (1e-4 * noise(f"{name}{step}", shape)).to(DEVICE, torch.bfloat16) for name, shape in shapes.items()
            )
            backend.begin_passes()
            ends = torch.tensor(list(accumulate(sizes)), dtype=torch.int32, device=DEVICE)
            rows.requires_grad_()
            output = backend.linear.grouped(rows, weight, ends) if len(sizes) > 1 else backend.linear(rows, weight)
            found = [output.detach(), *torch.autograd.grad(output, [rows, weight], gradient)]
            backend.update()

            wide = [tensor.detach().double().requires_grad_() for tensor in (rows, weight)]
            exact = torch.cat([a @ b.T for a, b in zip(wide[0].split(sizes), wide[1].view(-1, 144, 256), strict=True)])
            expected = [exact.detach(), *torch.autograd.grad(exact, wide, gradient.double())]
            steps.append([{i: tensor.cpu() for i, tensor in enumerate(own)} for own in (found, expected)])
        return steps


@pytest.mark.parametrize("sizes", [[256], [0, 37, 1, 0, 250, 16], [0, 0]], ids=["dense", "experts", "no tokens"])
@pytest.mark.parametrize("fp8", TOLERANCES)
def test_products_equal_float64(fp8, sizes):
    for found, expected in run_ranks(1, products, small_config(f"{TE} model.fp8={fp8}"), sizes)[0]:
        assert_close(found, expected, TOLERANCES[fp8])
        if fp8 != "null" and any(sizes):
            assert (found[0] - expected[0]).norm() > 0.01 * expected[0].norm(), "this was not FP8"


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(("key_heads", "key_width"), [(2, 128), (4, 192)], ids=["gqa", "mla"])
def test_attention_equals_float32(key_heads, key_width, apart):
    shapes = {"q": (4, key_width), "k": (key_heads, key_width), "v": (key_heads, 128), "gradient": (4, 128)}
    *inputs, gradient = (noise(name, (96, 2, *shape)).bfloat16() for name, shape in shapes.items())
    starts, results = noise("starts", (2, 96)) > 1.5, []
    for function, device, dtype in [
        (make_backend(small_config(TE).model, frozenset(), False).attend, DEVICE, torch.bfloat16),
        (attend, "cpu", torch.float32),
    ]:
        leaves = [tensor.to(device, dtype).detach().requires_grad_() for tensor in inputs]
        output = function(*leaves, Documents.starting_at(starts, torch.device(device)) if apart else None)
        tensors = [output.detach(), *torch.autograd.grad(output, leaves, gradient.to(device, dtype))]
        results.append({i: tensor.cpu() for i, tensor in enumerate(tensors)})
    assert_close(*results, 2**-6)  # the weights, the output and their gradients are each rounded


@pytest.mark.parametrize(
    ("world", "overrides"),
    [(1, "train.recompute=full"), (2, "parallel.tp=2 parallel.ep=2"), (2, "parallel.pp=2 parallel.schedule=zbv")],
)
def test_a_steps_gradients_are_as_near_to_float32_as_torchs(world, overrides):
    batch = random_batch(small_config(SHAPE))

    def gradients(ranks, words):
        by_name = run_ranks(ranks, step_of, small_config(words), batch, timeout=240)[0][2]
        return torch.cat([by_name[name].flatten() for name in sorted(by_name)])

    exact = gradients(1, f"{SHAPE} train.dtype=float32")
    plain, te, fp8 = (
        (gradients(world, f"{TE} {overrides} {words}") - exact).norm() / exact.norm()
        for words in ("model.backend=torch", "", "model.fp8=delayed")
    )
    assert te <= 2 * plain
    assert te < fp8 <= 32 * plain  # E5M2 has five bits fewer than bf16


def test_a_run_moves_between_back_ends_and_keeps_its_scales(train, tmp_path):
    def histories(step):
        tensors = {}
        for path in (tmp_path / "run" / "checkpoints" / f"step_{step:08d}").glob("*.safetensors"):
            tensors |= {name: tensor for name, tensor in load_file(path).items() if name.startswith("fp8/")}
        return tensors

    common = f"{TE} train.steps=8 checkpoint.keep=0"
    train(1, f"{common} model.backend=torch train.stop_at=2")
    assert "unverified on hardware" in train(1, f"{common} model.fp8=delayed train.stop_at=4").stdout
    train(2, f"{common} model.fp8=delayed parallel.ep=2 train.stop_at=6")
    before, after = histories(4), histories(6)
    assert before.keys() == after.keys() >= {"fp8/layers.1.mlp.experts.gate", "fp8/layers.0.attention.q"}
    for name, history in before.items():
        assert history[:, :2].min() > 0
        assert torch.equal(after[name][:, 2:], history[:, :-2])
    assert run_command(1, "generate", tmp_path / "run", "--prompt", "a", "--max-tokens", "2")[0].code == 0
    train(1, f"{common} model.backend=torch")
    assert not histories(8)
    losses = [row["loss"] for row in metrics_of(tmp_path / "run")]
    assert losses[7] < losses[4] < losses[0], json.dumps(losses)
