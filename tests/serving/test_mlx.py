"""`attnres export --for mlx`, judged by mlx-lm."""

import numpy as np
import pytest

from exported import settings_in, tensors_in
from served import LENGTH, PROMPT, QUICK, TEXT, assert_decodes, error_of

mx = pytest.importorskip("mlx.core", reason="MLX has no build for this platform")

import mlx_lm  # noqa: E402
from mlx_lm.models.cache import make_prompt_cache  # noqa: E402
from mlx_lm.utils import load_model  # noqa: E402

mx.disable_compile()  # which on a CPU takes a minute in the C++ compiler

SLOW = [
    pytest.param(name, marks=pytest.mark.slow)
    for name in ("kimi_usual_eps", "kimi_groups", "converted", "qwen3", "twin")
]
NATIVE = {"kimi": "kimi_k3", "kimi_usual_eps": "kimi_k3", "llama": "llama", "qwen3": "qwen3"}


def as_array(logits):
    return np.array(logits.astype(mx.float32))


@pytest.mark.parametrize("name", [*QUICK, *SLOW])
def test_prefill_and_cached_decoding_equal_trainings(served, name):
    ours = served(name, "mlx")
    assert settings_in(ours.folder)["model_type"] == NATIVE.get(name, "attnres")
    model, _ = load_model(ours.folder, trust_remote_code=name not in NATIVE)
    assert error_of(as_array(model(mx.array(ours.tokens.numpy()))), ours.logits) < 1e-5
    cache = make_prompt_cache(model)
    assert_decodes(ours, lambda ids: as_array(model(mx.array([ids]), cache=cache)[0]))


def test_its_own_loader_and_batched_generation_give_our_ids(served):
    """The server generates in this way, from prompts of several lengths."""
    ours = served("mixed", "mlx")
    model, tokenizer = mlx_lm.load(str(ours.folder), trust_remote_code=True)
    assert tokenizer.encode(TEXT.decode() + "é<|endoftext|>") == list(TEXT + "é<|endoftext|>".encode())
    assert tokenizer.eos_token_ids == {256}
    prompts = [row[: PROMPT + extra].tolist() for extra, row in enumerate(ours.tokens)]
    made = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=[LENGTH - len(row) for row in prompts])
    rests = [row[len(prompt) :].tolist() for row, prompt in zip(ours.tokens, prompts, strict=True)]
    assert made.texts == [tokenizer.decode(rest) for rest in rests]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("aligned", "float32"), ("hybrid_dense", "bfloat16")])
def test_its_own_quantization_stays_close(served, name, dtype, tmp_path):
    """On a CPU, MLX has experts only in float32."""
    ours = served(name, "mlx", dtype)
    mlx_lm.convert(str(ours.folder), str(tmp_path / "q8"), True, q_group_size=32, q_bits=8, trust_remote_code=True)
    assert any(name.endswith(".scales") for name in tensors_in(tmp_path / "q8"))
    for folder in (ours.folder, tmp_path / "q8"):
        model, _ = load_model(folder, trust_remote_code=True)
        logits = as_array(model(mx.array(ours.tokens.numpy())))
        errors = [error_of(*pair) for pair in zip(logits.reshape(-1, 264), ours.logits.flatten(0, 1), strict=True)]
        assert 0 < np.median(errors) < 0.1  # rounding sends a few tokens to other experts, which changes them wholly
