"""`attnres export --for vllm`, judged by the whole engine that `VLLM_PYTHON` has installed."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from exported import export, in_one_rank
from served import config_of, error_of, train_and_decode

PYTHON = os.environ.get("VLLM_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="VLLM_PYTHON does not name an installed vLLM")]

# Each is a row of training's batch, a prompt's length and a number of new tokens. A row's last 8 tokens are greedy.
REQUESTS = [(0, 82, 8), (1, 85, 5), (2, 7, 1), (2, 83, 7)]
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**25,
    "max_num_seqs": 4,
    "kernel_config": {"enable_jit_warmup": False},
}
# Prompts then span several steps and several pages. On a CPU, vLLM cannot do this with a cache of MLA's latent.
IN_PIECES = {"max_num_batched_tokens": 48, "block_size": 32, "enable_prefix_caching": True}
WHOLE = {"enable_prefix_caching": False}
MODELS = {
    **dict.fromkeys(["default", "moonlight", "converted", "llama", "mixed"], IN_PIECES),
    "moonlight_released": WHOLE,
}


def answers_of(folder, options, tokens, home):
    requests = [(tokens[row, :length].tolist(), count) for row, length, count in REQUESTS]
    job = {"folder": str(folder), "options": OPTIONS | options, "requests": requests, "out": str(home / "seen.pt")}
    (home / "job.json").write_text(json.dumps(job))
    variables = os.environ | dict.fromkeys(["HF_MODULES_CACHE", "VLLM_CACHE_ROOT"], str(home))
    variables |= dict.fromkeys(["HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"], "1")
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    script = Path(__file__).parent.parent / "vllm_requests.py"
    subprocess.run([PYTHON, script, home / "job.json"], env=variables, check=True)
    return torch.load(home / "seen.pt")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", MODELS)
def test_a_batch_of_requests_gets_what_training_computes(name, tmp_path):
    config = config_of(name, "train.seq_len=90 model.hidden=64")  # its experts on a CPU need a multiple of 32
    (ours,) = in_one_rank(train_and_decode, [(config, tmp_path / "run")])
    assert export(tmp_path / "run", tmp_path / "served", "--for", "vllm") == 0
    seen = answers_of(tmp_path / "served", MODELS[name], ours["tokens"], tmp_path)

    for answers in (seen["first"], seen["again"]):
        for (row, length, count), answer in zip(REQUESTS, answers, strict=True):
            if count > 1:
                assert answer["tokens"] == ours["tokens"][row, length:].tolist()
            first = 0 if answers is seen["first"] else length - 1
            logits = ours["logits"][row, first : length + count - 1]
            error = error_of(answer["logprobs"] + logits.logsumexp(-1, keepdim=True), logits)
            print(f"{name}: relative error {error:.1e}, {answer['cached']} tokens from the cache")
            assert error < 1e-5
    assert any(answer["cached"] for answer in seen["again"]) == MODELS[name]["enable_prefix_caching"]
