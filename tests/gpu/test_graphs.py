"""Training with `cuda_graphs` against the same steps launched from Python."""

import shutil

import pytest

from gpu.helpers import graphs_on, losses_of, slow_on_a_cpu

OTHER_PATHS = "chunked_loss,fused_experts,fused_max_logit,fused_wgrad,unpadded_read"
EAGER = "train.compile=false"  # compiling for every layout would take most of the time


@slow_on_a_cpu
@pytest.mark.parametrize(
    ("ranks", "paths", "keys"),
    [
        (1, "", "train.recompute=selective optim.qk_clip=0.5"),
        (1, OTHER_PATHS, "model.vocab_size=32768 optim.qk_clip=0.5"),
        (4, "", f"parallel.pp=2 parallel.vpp=2 train.recompute=full model.tie_embeddings=true {EAGER}"),
        (4, "", f"parallel.pp=2 parallel.schedule=zbv parallel.tp=2 optim=adamw {EAGER}"),
    ],
)
def test_replayed_steps_equal_launched_ones(device, ranks, paths, keys, run, tmp_path):
    if device == "cpu" and (paths or ranks > 1):
        pytest.skip("tests/parallel/test_graphs.py simulates these")

    def losses(name, *others):
        chosen = ",".join(filter(None, [paths, *others]))
        return losses_of(run(name, f"{keys} checkpoint.every=4 train.fast_paths=[{chosen}]", ranks, graphs_on(device)))

    launched, replayed = losses("launched"), losses("replayed", "cuda_graphs")
    shutil.copytree(tmp_path / "replayed", tmp_path / "resumed", ignore=shutil.ignore_patterns("step_00000008"))
    resumed = losses("resumed", "cuda_graphs")
    for found in (replayed, resumed):
        assert found == pytest.approx(launched, rel=1e-3)  # attention's backward kernels sum in any order
    # The step after a resume is launched from Python, where the unbroken run replayed it.
    assert resumed[5, "loss"] == replayed[5, "loss"]
