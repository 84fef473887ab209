"""Chunked prefill and decoding by CUDA graph against the training forward pass, then the command on two ranks."""

import json
import sysconfig
import tempfile
from dataclasses import replace

import torch
from torch import Tensor

from attnres_parallel.runtime.fusion import set_compiler
from attnres_parallel.runtime.groups import Groups
from attnres_train.inference.decoder import SLOTS_AT_A_TIME, Decoder
from attnres_train.inference.launch import join_ranks
from attnres_train.inference.model import Model
from attnres_train.model.sublayer import AuxOutputs, Sequences
from attnres_train.schema.load import load_config
from benchmarks.gpu_check.launch import attnres
from benchmarks.inference import draw_weights

# Every token takes all experts: otherwise one rounding could change a choice, and the logits by far more.
MODEL = (
    "model.layers=2 model.hidden=256 model.head_dim=128 model.mla.kv_rank=512 model.mla.shared_key_dim=64 "
    "model.mla.rope=true model.moe.top_k=8 model.init_std=0.05 residual.block_size=3"
)
FLOAT32_TOLERANCE = 1e-5
BF16_MARGIN = 2  # over the error of the training forward pass in bf16
STEPS = 6


def check(device: torch.device) -> bool:
    """KDA is in float32 here. Its bf16 kernels take minutes to compile, and belong to the part `kda`."""
    cases = {"[kda,gqa]": "float32", "[mla,gqa]": "bfloat16"}
    return all([*(check_model(device, kinds, dtype) for kinds, dtype in cases.items()), _check_command(device)])


def check_model(device: torch.device, kinds: str, dtype: str) -> bool:
    words = [*MODEL.split(), f"model.attention={kinds}", f"run.device={device.type}", f"train.dtype={dtype}"]
    config = load_config([*words, *(["train.compile=false"] if dtype == "float32" else [])])
    # The cache grows after the third step, so there are two graphs.
    lengths = torch.tensor([SLOTS_AT_A_TIME - 3 if device.type == "cuda" else 20, 1, 17], device=device)
    everyone = torch.arange(len(lengths), device=device)
    with join_ranks(config, 1) as groups:
        model = Model(config, groups)
        draw_weights(model)
        for shard in model.shards():
            if shard.name.endswith("depth_query"):
                shard.values.normal_(std=0.05)
        tokens = torch.randint(config.model.vocab_size, (len(lengths), int(lengths.max()) + STEPS), device=device)
        decoder = Decoder(model, [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)])
        found = [decoder.prefill(chunk=int(lengths.max()))]
        found += [decoder.step(tokens[everyone, lengths + i]).clone() for i in range(STEPS)]
        set_compiler(None)
        places = lengths - 1 + torch.arange(1 + STEPS, device=device).unsqueeze(1), everyone
        exact, trained = (_training_logits(each, tokens)[places] for each in (_in_float32(model, groups), model))
    error, usual = (
        float(((own - exact).norm(dim=-1) / exact.norm(dim=-1)).max()) for own in (torch.stack(found), trained)
    )
    limit = FLOAT32_TOLERANCE if dtype == "float32" else BF16_MARGIN * usual
    print(f"{kinds} in {dtype}: {error:.1e}, at most {limit:.1e}: {'ok' if error <= limit else 'FAILED'}", flush=True)
    return error <= limit


def _in_float32(model: Model, groups: Groups) -> Model:
    wide = Model(replace(model.config, train=replace(model.config.train, dtype="float32")), groups)
    for target, source in zip(wide.shards(), model.shards(), strict=True):
        target.values.copy_(source.values)
    return wide


@torch.no_grad()
def _training_logits(model: Model, tokens: Tensor) -> Tensor:
    """[positions, sequences, vocabulary]."""
    stage, sequences = model.stage, Sequences(len(tokens))
    assert stage.embedding
    state = stage.scheme.start(stage.embedding(tokens))
    for segment in stage.segments:
        state = stage.scheme.advance(
            state, segment, lambda i, rows: stage.sublayers[str(i)](rows, sequences, AuxOutputs())
        )
    return model.logits(stage.scheme.finish(state)).view(*tokens.T.shape, -1)


def _check_command(device: torch.device) -> bool:
    """Two ranks on one card put NCCL's exchanges into the graph."""
    with tempfile.TemporaryDirectory() as folder:
        keys = "train.steps=20 train.dtype=float32 train.compile=false wandb.mode=disabled run.share_gpus=true"
        place = [f"data.paths=[{folder}/text]", f"run.dir={folder}/run", f"run.device={device.type}"]
        generate = ["generate", f"{folder}/run", "--prompt=def wrap(", "--prompt=", "--max-tokens=16", "--chunk=8"]
        jobs = [
            (["prepare", f"{sysconfig.get_path('stdlib')}/textwrap.py", "--out", f"{folder}/text"], 1),
            (["train", *keys.split(), *place], 1),
            *(([*generate, f"--device={device.type}"], ranks) for ranks in (1, 2)),
        ]
        texts = []
        for words, ranks in jobs:
            succeeded, output = attnres(words, ranks)
            if not succeeded:
                print(output)
                return False
            texts.append([json.loads(line) for line in output.splitlines() if line.startswith('{"prompt"')])
    passed = len(texts[-1]) == 2 and texts[-1] == texts[-2]
    print(f"attnres generate on two ranks and on one: {'the same' if passed else f'FAILED: {texts[-2:]}'}")
    return passed
