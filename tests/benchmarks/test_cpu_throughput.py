"""`python -m benchmarks.speed throughput --device cpu`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.speed.cpu_throughput import comparisons
from benchmarks.speed.turns import StepTime

ROOT = Path(__file__).parents[2]


def test_ratios_are_taken_within_rounds_and_against_the_fastest_peer():
    # The cores' speed drifts, and in the first round something disturbs Block alone.
    drift = [1, 2, 4, 8, 16]
    seconds = {"block": (1.1, 0.9), "prenorm": (1, 1), "torchtitan": (2, 1), "transformers": (2, 0.5)}
    times = {arm: [StepTime(slow * own[0], slow * own[1]) for slow in drift] for arm, own in seconds.items()}
    times["block"][0] = StepTime(50, 50)
    found = dict(comparisons(times))
    assert found["block / torchtitan, speed"]["median"] == 1.5
    fastest = found["block / the fastest peer, speed (at least 1.25)"]
    assert (fastest["peer"], fastest["median"], fastest["min"]) == ("transformers", 1.25, 0.025)
    assert found["block / prenorm, gradients time (at most 1.06)"]["median"] == 1.1
    assert found["block / prenorm, step time"]["median"] == 1


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_peers_train_a_model_of_our_size(tmp_path):
    peers = ["megatron-core", "transformers"]
    shape = "model.layers=2 model.hidden=64 model.vocab_size=256 train.seq_len=32 train.compile=false"
    words = ["throughput", "--device=cpu", "--rounds=2", "--arms", "block", "prenorm", *peers, "--set", *shape.split()]
    subprocess.run([sys.executable, "-m", "benchmarks.speed", *words, "--out", tmp_path / "out"], cwd=ROOT, check=True)
    results = json.loads((tmp_path / "out").read_text())["results"]
    for peer in peers:
        assert not results[f"{peer}: settings"]["errors"]
        assert results[peer]["parameters"] == results["prenorm"]["parameters"]
        assert results[peer]["loss"] == pytest.approx(results["prenorm"]["loss"], rel=0.02)
