"""`attnres export --for vllm` and `--for sglang`, judged by as much of those engines as runs without their kernels.

tests/vllm_on_cpu.py and tests/sglang_on_cpu.py say what they simulate.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from exported import settings_in, tensors_in
from served import LENGTH, PROMPT, error_of

PYTHON = Path(sys.prefix, "engines", "bin", "python")
TESTS = Path(__file__).parent.parent
# Each model, with classes that show by which route and with which of the engine's own layers it ran.
RUN = {
    "vllm": {
        "default": {"TransformersMoEForCausalLM", "QKVParallelLinear", "MoERunner"},
        "moonlight": {"TransformersMoEForCausalLM", "Attention"},
        "moonlight_released": {"TransformersMoEForCausalLM", "MLAAttention"},
        "converted": {"TransformersForCausalLM"},
        "mixed": {"AttnResHybridForCausalLM", "FusedRMSNormGated"},
        "hybrid_dense": {"AttnResHybridForCausalLM"},
        "llama": {"LlamaAttention"},
    },
    "sglang": {
        "default": {"TransformersMoEForCausalLM", "FusedMoE"},
        "moonlight": {"TransformersMoEForCausalLM", "FusedMoE"},
        "llama": {"TransformersForCausalLM"},
    },
}
ONLY_LOADED = {
    "vllm": dict.fromkeys(["kimi_released", "k3_released"], "KimiLinearForCausalLM"),
    "sglang": dict.fromkeys(["kimi_released", "k3_released"], "KimiK3LinearForCausalLM")
    | {"deepseek_released": "DeepseekV3ForCausalLM"},
}


def run_in(engine, served, names, home, world=1):
    """Returns what the engine's process saw of each model."""
    if not PYTHON.exists():
        pytest.skip("vLLM and SGLang are not installed: run `make .venv/engines/installed`")
    jobs = []
    for name in names:
        ours = served(name, engine)
        prompt = None if name in ONLY_LOADED[engine] else ours.tokens[0, :PROMPT].tolist()
        jobs.append({"folder": str(ours.folder), "prompt": prompt, "length": LENGTH, "out": str(home / name)})
    (home / "jobs.json").write_text(json.dumps(jobs))
    folders = dict.fromkeys(["HF_MODULES_CACHE", "VLLM_CACHE_ROOT", "STORE"], str(home))
    variables = os.environ | folders | {"HF_HUB_OFFLINE": "1", "WORLD_SIZE": str(world), "VLLM_HOST_IP": "127.0.0.1"}
    del variables["TRITON_INTERPRET"]
    words = [PYTHON, TESTS / f"{engine}_on_cpu.py", home / "jobs.json"]
    ranks = [subprocess.Popen(words, env=variables | {"RANK": str(rank)}) for rank in range(world)]
    try:
        assert [rank.wait(280) for rank in ranks] == [0] * world
    finally:
        for rank in ranks:
            rank.kill()
    seen = {name: torch.load(home / name) for name in names}
    assert not [result["error"] for result in seen.values() if "error" in result]
    return seen


def assert_equals_training(seen, ours):
    assert seen["tokens"] == ours.tokens[0].tolist()
    error = error_of(seen["logits"], ours.logits[0])
    print(f"{ours.run.name}: relative error {error:.1e}")
    assert error < 1e-5


def assert_loaded_whole(seen, folder):
    """`folder` is the export for transformers, which has the weights as they were trained."""
    ours, theirs = tensors_in(folder), seen["weights"]
    rank = settings_in(folder)["kv_lora_rank"]
    for name in [name for name in ours if name.endswith("kv_a_proj_with_mqa.weight")]:
        down = ours.pop(name)
        factor = (seen["epsilons"][name.replace("proj_with_mqa.weight", "layernorm")] / 1e-6) ** 0.5
        torch.testing.assert_close(theirs[name], torch.cat([down[:rank] * factor, down[rank:]]))
    norms = {eps for name, eps in seen["epsilons"].items() if eps and not name.endswith("kv_a_layernorm")}
    assert norms == {settings_in(folder)["rms_norm_eps"]}
    values = torch.cat([weight.flatten().float() for weight in theirs.values()]).unique()
    for name, tensor in ours.items():
        if name in theirs:
            assert torch.equal(theirs[name].flatten()[: tensor.numel()], tensor.flatten()), name
        else:  # the engine has joined it with others
            sample = tensor.flatten()[::97]
            assert torch.equal(values[torch.searchsorted(values, sample.contiguous())], sample), name


@pytest.mark.slow
@pytest.mark.parametrize("engine", RUN)
def test_the_engine_builds_loads_and_computes_what_training_does(served, engine, tmp_path):
    seen = run_in(engine, served, [*RUN[engine], *ONLY_LOADED[engine]], tmp_path)
    for name, classes in RUN[engine].items():
        assert classes <= set(seen[name]["classes"]), name
        assert_equals_training(seen[name], served(name, engine))
    for name, class_name in ONLY_LOADED[engine].items():
        assert class_name in seen[name]["classes"]
        assert_loaded_whole(seen[name], served(name, "transformers").folder)


@pytest.mark.slow
def test_vllm_splits_it_between_two_ranks(served, tmp_path):
    for name, seen in run_in("vllm", served, ["default", "moonlight", "mixed"], tmp_path, world=2).items():
        assert_equals_training(seen, served(name, "vllm"))
