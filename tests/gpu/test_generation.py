"""Chunked prefill and decoding by CUDA graph against the training forward pass, then the command on two ranks."""

from dataclasses import replace

import pytest
import torch

from attnres_parallel.runtime.fusion import set_compiler
from attnres_train.inference.decoder import SLOTS_AT_A_TIME, Decoder
from attnres_train.inference.launch import join_ranks
from attnres_train.inference.model import Model
from attnres_train.loading import load_config
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.sublayer import Sequences
from benchmarks.inference import draw_weights
from gpu.helpers import attnres, slow_on_a_cpu
from ranks import run_ranks

# Every token takes all experts: otherwise one rounding could change a choice, and the logits by far more.
MODEL = (
    "model.layers=2 model.hidden=256 model.head_dim=128 model.mla.kv_rank=512 model.mla.shared_key_dim=64 "
    "model.mla.rope=true model.moe.top_k=8 model.init_std=0.05 residual.block_size=3"
)
STEPS = 6


@torch.no_grad()
def training_logits(model, tokens):
    """[positions, sequences, vocabulary]."""
    stage, sequences = model.stage, Sequences(len(tokens))
    state = stage.scheme.start(stage.embedding(tokens))
    for segment in stage.segments:
        state = stage.scheme.advance(state, segment, lambda i, x: stage.sublayers[str(i)](x, sequences, AuxOutputs()))
    return model.logits(stage.scheme.finish(state)).view(*tokens.T.shape, -1)


def decoding_errors(device, keys):
    """Of decoding, and of the training forward pass, both against that pass in float32."""
    torch.manual_seed(0)
    config = load_config(f"{MODEL} run.device={device} {keys}".split())
    # The cache grows after the third step, so there are two graphs.
    lengths = torch.tensor([SLOTS_AT_A_TIME - 3 if device == "cuda" else 20, 1, 17], device=device)
    everyone = torch.arange(len(lengths), device=device)
    with join_ranks(config, 1) as groups:
        model, wide = (
            Model(config, groups),
            Model(replace(config, train=replace(config.train, dtype="float32")), groups),
        )
        draw_weights(model)
        for shard, copy in zip(model.shards(), wide.shards(), strict=True):
            if shard.name.endswith("depth_query"):
                shard.values.normal_(std=0.05)
            copy.values.copy_(shard.values)
        tokens = torch.randint(config.model.vocab_size, (len(lengths), int(lengths.max()) + STEPS), device=device)
        decoder = Decoder(model, [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)])
        found = [decoder.prefill(chunk=int(lengths.max()))]
        found += [decoder.step(tokens[everyone, lengths + i]).clone() for i in range(STEPS)]
        set_compiler(None)
        places = lengths - 1 + torch.arange(1 + STEPS, device=device).unsqueeze(1), everyone
        exact, trained = (training_logits(each, tokens)[places] for each in (wide, model))
    return [float(((own - exact).norm(dim=-1) / exact.norm(dim=-1)).max()) for own in (torch.stack(found), trained)]


def assert_decodes_as_it_trains(device, kinds, dtype):
    keys = f"model.attention={kinds} train.dtype={dtype} {'train.compile=false' if dtype == 'float32' else ''}"
    ((error, usual),) = run_ranks(1, decoding_errors, device, keys, timeout=850)
    assert error <= (1e-5 if dtype == "float32" else 2 * usual)


@slow_on_a_cpu
@pytest.mark.parametrize(("kinds", "dtype"), [("[kda,gqa]", "float32"), ("[mla,gqa]", "bfloat16")])
def test_decoding_equals_the_forward_pass(device, kinds, dtype):
    assert_decodes_as_it_trains(device, kinds, dtype)


@slow_on_a_cpu
def test_two_ranks_generate_what_one_does(device, run, tmp_path):
    """Two ranks on one card put NCCL's exchanges into the graph."""
    run("run", "train.steps=20 train.dtype=float32 train.compile=false")
    words = f"generate {tmp_path}/run --prompt=def --prompt= --max-tokens=16 --chunk=8 --device={device}"
    alone, error_guard = (attnres(words, ranks) for ranks in (1, 2))
    assert error_guard == alone and alone.count('{"prompt"') == 2
