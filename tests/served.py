"""Small trained models, and what training computes with them: made once for the tests of all engines."""

import fcntl
import os
from types import SimpleNamespace

import pytest
import torch

from attnres_train.checkpoint.folder import Checkpoints
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.storage import Manifest
from attnres_train.config.typed import as_plain
from attnres_train.data.batch import Batch
from exported import changed, export, in_one_rank
from small import engine_for, perturb, small_config

TEXT = b"async def main(loop):\n    await asyncio.sleep(1)\n    return loop.time()\n"
PROMPT, LENGTH = 12, 20
BASE = "model.hidden=48 train.seq_len=20 train.global_batch=3 train.micro_batch=3"
MLA = "model.mla.kv_rank=20 model.mla.shared_key_dim=6"
RELEASED = "model.heads=2 model.kv_heads=2 model.head_dim=128 model.mla.kv_rank=512 model.mla.shared_key_dim=64"
YARN = (
    "model.rope_base=50 model.rope_scaling.rope_type=yarn model.rope_scaling.factor=4 "
    "model.rope_scaling.original_max_position_embeddings=8"
)
# The engines have epsilons of their own, so a model whose epsilon is large shows whether the export makes up for them.
QUICK = {
    "default": "model.qk_norm=false",
    "kimi": f"{MLA} model.attention=[kda,mla] model.mla.q_rank=28 model.norm_eps=1e-6 model.tie_embeddings=true "
    "residual.block_size=4 residual.logit_scale=0.7",
    "moonlight": f"{MLA} {YARN} model.rope_scaling.mscale_all_dim=0.7 model.attention=[mla] model.mla.rope=true "
    "model.mla.interleaved=true model.mla.q_rank=28 model.moe.groups=4 model.moe.top_groups=2 model.layers=2 "
    "model.moe.shared_experts=2 residual.name=full residual.like_sum=true",
    "mixed": f"{MLA} model.attention=[swa,kda,gqa,mla] model.layers=4 model.head_dim=32 model.swa.window=5 "
    "model.qkv_bias=true model.out_bias=true model.moe.score=softmax model.moe.renormalise=false "
    "model.moe.shared_experts=0 model.tie_embeddings=true",
    "llama": "residual.name=prenorm model.qk_norm=false model.moe.experts=0 model.layers=2 model.head_dim=32",
}
PRENORM = "residual.name=prenorm model.layers=2"
K3_PARTS = (
    "model.activation=situ model.situ_beta=0.7 model.situ_linear_beta=1.1 model.moe.latent_dim=32 "
    "model.mla.output_gate=true model.kda.full_rank_gate=true model.kda.decay_lower_bound=-5"
)
OTHERS = {
    "kimi_usual_eps": f"{MLA} model.attention=[kda,mla] model.norm_eps=1e-5 residual.block_size=2",
    "kimi_groups": f"{MLA} model.attention=[mla,kda] model.norm_eps=1e-6 model.moe.groups=4 model.moe.top_groups=2 "
    "model.moe.shared_experts=0 residual.block_size=2",
    "k3": f"{MLA} {K3_PARTS} model.attention=[kda,mla] model.mla.q_rank=28 model.norm_eps=1e-6 residual.block_size=4",
    "k3_released": f"{RELEASED} {K3_PARTS} model.attention=[kda,mla] model.hidden=1024 model.norm_eps=1e-5 "
    "model.layers=2 residual.block_size=2 model.init_std=0.03",
    "kimi_dense": f"{MLA} {PRENORM} model.attention=[kda,mla] model.norm_eps=1e-6 model.moe.experts=0",
    "kimi_released": f"{RELEASED} model.attention=[kda,mla] model.hidden=1024 model.norm_eps=1e-5 model.layers=2 "
    "residual.block_size=2 model.init_std=0.03",
    "moonlight_released": f"{RELEASED} model.attention=[mla] model.mla.rope=true model.mla.interleaved=true "
    "model.layers=2",
    "converted": f"{YARN} model.attention=[gqa,swa] model.swa.window=5 model.moe.experts=0 model.qkv_bias=true "
    "model.tie_embeddings=true residual.like_sum=true",
    "hybrid_dense": "model.attention=[kda,gqa] model.head_dim=32 model.moe.experts=0 model.layers=2",
    "scaled_llama": f"{PRENORM} {YARN} model.qk_norm=false model.moe.experts=0 model.qkv_bias=true model.out_bias=true",
    "qwen3": f"{PRENORM} model.moe.experts=0 model.tie_embeddings=true",
    "twin": f"{PRENORM} model.qkv_bias=true model.moe.score=softmax model.moe.shared_experts=0",
    "deepseek": f"{MLA} {PRENORM} model.attention=[mla] model.mla.rope=true model.mla.q_rank=28",
    "deepseek_released": f"{RELEASED} {PRENORM} model.attention=[mla] model.mla.rope=true model.mla.interleaved=true",
    "aligned": "model.attention=[kda,mla] model.hidden=64 model.head_dim=32 model.mla.kv_rank=96 model.mlp_hidden=160 "
    "model.mla.shared_key_dim=16 model.moe.expert_hidden=32 model.norm_eps=1e-6 residual.block_size=2",
}


def config_of(name, more=""):
    return changed(small_config(), f"{BASE} {(QUICK | OTHERS)[name]} {more}")


def train_and_decode(config, run_dir):
    """Inside a rank. Returns sequences whose ends are greedy, and training's logits for them."""
    length = config.train.seq_len
    windows = torch.tensor(list((TEXT * length)[: 3 * (length + 1)])).view(3, -1)
    batch = Batch(windows[:, :-1].clone(), windows[:, 1:], starts=torch.zeros(3, length, dtype=torch.bool))
    with engine_for(config) as engine:
        perturb(engine)
        for step in range(2):
            engine.update(0.003, engine.compute_gradients(batch).grad_norm, step)
        data = [{"metadata": [{"tokenizer": "bytes", "vocab_size": 257, "eod_id": 256}]}]
        manifest = Manifest(Progress(), as_plain(config), data, [])
        Checkpoints(run_dir, engine.groups.control).save(manifest, engine.shards(with_copies=False))

        seen = []
        engine.model.stage(0).head.register_forward_pre_hook(lambda head, inputs: seen.append(head.logits(inputs[0])))
        for position in range(length - (LENGTH - PROMPT), length + 1):
            engine.evaluate(batch)
            logits = seen.pop().view(length, 3, -1).transpose(0, 1)
            if position < length:
                batch.tokens[:, position] = logits[:, position - 1, :256].argmax(-1)
        return {"tokens": batch.tokens, "logits": logits.clone()}


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """Returns a function from a model's name, an engine and flags to its export and training's results."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "served"
    root.mkdir(exist_ok=True)

    def exported(name, engine, dtype="float32"):
        out = root / name / f"{engine}-{dtype}"
        with (root / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (root / name / "ours.pt").exists():
                group = QUICK if name in QUICK else OTHERS  # a rank's first engine costs far more than its later ones
                names = [other for other in group if not (root / other / "ours.pt").exists()]
                results = in_one_rank(train_and_decode, [(config_of(name), root / name) for name in names])
                for trained, result in zip(names, results, strict=True):
                    torch.save(result, root / trained / "ours.pt")
            if not out.exists():
                assert export(root / name, out, "--for", engine, "--dtype", dtype) == 0
        return SimpleNamespace(run=root / name, folder=out, **torch.load(root / name / "ours.pt"))

    return exported


def error_of(found, expected):
    """Returns the relative L2 error."""
    return float((torch.as_tensor(found).float() - expected).norm() / expected.norm())


def assert_decodes(model, step, tolerance=1e-5, row=0):
    """`step` takes the next ids of one sequence, keeps them in the engine's cache, and returns their logits."""
    tokens = model.tokens[row, :PROMPT].tolist()
    logits = [torch.as_tensor(step(tokens))]
    while len(tokens) < LENGTH:
        tokens.append(int(logits[-1][-1, :256].argmax()))
        logits.append(torch.as_tensor(step(tokens[-1:])))
    assert tokens == model.tokens[row].tolist()
    prefill, decoded = (
        error_of(logits[0], model.logits[row, :PROMPT]),
        error_of(torch.cat(logits[1:]), model.logits[row, PROMPT:]),
    )
    print(f"relative error: {prefill:.1e} in prefill, {decoded:.1e} in decoding")
    assert max(prefill, decoded) < tolerance
