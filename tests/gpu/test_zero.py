"""DeepSpeed beside the default engine, on two ranks."""

from importlib.util import find_spec

import pytest

from gpu.helpers import slow_on_a_cpu, verify

pytestmark = [slow_on_a_cpu, pytest.mark.skipif(not find_spec("deepspeed"), reason="DeepSpeed is not installed")]

ZERO = "parallel.engine=deepspeed parallel.zero"
# Many weights and few tokens, so that the weights decide the memory.
MODEL = "model.layers=8 model.hidden=1024 model.heads=8 model.moe.experts=16 model.moe.expert_hidden=512"
TINY = (
    "model.layers=2 model.hidden=64 model.head_dim=16 model.moe.experts=4 model.moe.expert_hidden=32 train.seq_len=16"
)


@pytest.mark.parametrize(
    "keys",
    [
        f"{ZERO}=1 optim=adamw",
        f"{ZERO}=2 parallel.offload=optimizer",
        f"{ZERO}=3 parallel.offload=all train.recompute=full model.tie_embeddings=true",
    ],
)
def test_each_stage_equals_one_process(device, keys):
    verify(keys, device, ranks=2)


@pytest.mark.parametrize(("stage", "offload"), [(1, "none"), (2, "none"), (3, "none"), (2, "optimizer"), (3, "all")])
def test_a_bf16_run_follows_the_default_engine(device, stage, offload, run):
    """A run with offload stops half way, and resumes."""
    default = run("default", MODEL, 2, tiny=TINY)
    for stop in [8] if offload == "none" else [4, 8]:
        rows = run("zero", f"{MODEL} {ZERO}={stage} parallel.offload={offload} train.stop_at={stop}", 2, tiny=TINY)
    for name in ("loss", "grad_norm"):  # the same kernels on the same weights: only the order of sums differs
        assert rows[0][name] == pytest.approx(default[0][name], rel=1e-3)
    # By then bf16 has rounded some weights the other way.
    assert rows[-1]["val_loss"] == pytest.approx(default[-1]["val_loss"], rel=2e-2)
    if device == "cuda" and offload != "none":
        assert rows[-1]["memory_gib"] < default[-1]["memory_gib"]
