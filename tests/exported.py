"""Small models, their exports, and what an outsider saw of them: made once for the tests of export and import."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from functools import reduce
from operator import getitem
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from attnres_train.checkpoint.folder import Checkpoints
from attnres_train.checkpoint.progress import Progress
from attnres_train.checkpoint.storage import Manifest
from attnres_train.commands.main import main
from attnres_train.config.overrides import parse_overrides
from attnres_train.config.typed import as_plain, build, key_types
from attnres_train.huggingface import export as exporter
from attnres_train.schema.config import Config
from ranks import run_ranks
from small import HYBRID, engine_for, perturb, random_batch, small_config, state_of

KIMI = "model=tiny_hybrid model.attention=[kda]"
MODELS = {
    "kimi_block": f"{KIMI} residual.block_size=4 residual.logit_scale=0.7 model.tie_embeddings=true",
    "kimi_prenorm": f"{KIMI} residual=prenorm model.moe.shared_experts=2",
    "kimi_dense": f"{KIMI} residual=prenorm model.moe.experts=0 model.attention=[mla] model.layers=1",
    "odd_block": f"{HYBRID} model.mla.rope=true model.rope_base=50 model.moe.shared_experts=0 model.moe.dense_layers=0",
    "full": "residual=full residual.logit_scale=3 model.qk_norm=false model.tie_embeddings=true model.layers=2",
    "window": "model.attention=[swa,kda,gqa] model.swa.window=5",
    "only_kda": "residual=prenorm model.attention=[kda] model.kda.conv_size=2 model.moe.experts=0 model.layers=2",
}
TOKENS = random_batch(small_config("train.micro_batch=4"))


def config_of(name, more=""):
    return changed(small_config(f"{MODELS[name]} train.micro_batch=4"), more)


def changed(config, words):
    """Without Hydra, which would take a tenth of these tests' time."""
    values = as_plain(config)
    for key, value in parse_overrides(words.split(), (), key_types(Config))[1]:
        *sections, last = key.split(".")
        reduce(getitem, sections, values)[last] = value
    return build(Config, values)


def weights_of(engine):
    return {name: tensor for name, tensor in state_of(engine).items() if name.startswith(("weight/", "buffer/"))}


def logits_of(engine):
    logits = []
    engine.model.stage(0).head.register_forward_pre_hook(lambda head, inputs: logits.append(head.logits(inputs[0])))
    engine.evaluate(TOKENS)
    return logits[0].view(*TOKENS.tokens.T.shape, -1).transpose(0, 1)


def save_model(config, run_dir):
    """Inside a rank."""
    data = [{"metadata": [{"tokenizer": "bytes", "vocab_size": 257, "eod_id": 256}]}]
    with engine_for(config) as engine:
        perturb(engine)
        manifest = Manifest(Progress(), as_plain(config), data, [])
        Checkpoints(run_dir, engine.groups.control).save(manifest, engine.shards(with_copies=False))
        return weights_of(engine), logits_of(engine) if engine.groups.world.size() == 1 else None


def in_one_rank(function, calls):
    """A rank's first engine costs far more than its later ones."""
    return run_ranks(1, _each, function, calls)[0]


def _each(function, calls):
    return [function(*arguments) for arguments in calls]


def export(run, out, *flags):
    return main(["export", str(run), "--out", str(out), *map(str, flags)])


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())


def edit_manifest(run, edit):
    (path,) = (run / "checkpoints").iterdir()
    manifest = Manifest.read(path)
    edit(manifest)
    manifest.write(path)


def tokenizer_with_merges(path):
    """It would add a start token, cut texts short and pad them, none of which `prepare` does."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet, specials = pre_tokenizers.ByteLevel.alphabet(), ["<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=263, initial_alphabet=alphabet, special_tokens=specials)
    tokenizer.train_from_iterator(["one two one two"], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(8)
    tokenizer.save(str(path))
    return path


def exports_in(home):
    """Each model's checkpoint in ROOT/NAME, its export in ROOT/NAME/export, and what an outsider saw of them."""
    root = home / "exports"
    with (home / "exports.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "seen.pt").exists():
            shutil.rmtree(root, ignore_errors=True)
            make_exports(root)
    return SimpleNamespace(root=root, seen=torch.load(root / "seen.pt"), **torch.load(root / "ours.pt"))


def make_exports(root):
    saved = in_one_rank(save_model, [(config_of(name), root / name) for name in MODELS])
    weights, logits = (dict(zip(MODELS, column, strict=True)) for column in zip(*saved, strict=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exporter, "SHARD_BYTES", 30_000)  # less than an embedding
        for name in MODELS:
            assert export(root / name, root / name / "export") == 0
    assert export(root / "kimi_block", root / "bfloat16", "--dtype", "bfloat16") == 0
    foreign = shutil.copytree(root / "full" / "checkpoints", root / "foreign" / "checkpoints").parent
    edit_manifest(foreign, lambda manifest: manifest.data.clear())
    assert export(foreign, root / "merges", "--tokenizer", tokenizer_with_merges(root / "merges.json")) == 0

    torch.save({"weights": weights, "logits": logits}, root / "ours.pt")
    torch.save(TOKENS.tokens, root / "tokens.pt")
    outsider = subprocess.run(
        [sys.executable, "-I", Path(__file__).with_name("outsider.py"), root],
        env=os.environ | {"HF_HOME": str(root / "home"), "HF_MODULES_CACHE": str(root / "code"), "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert outsider.returncode == 0, outsider.stderr[-3000:]


def with_bytes(pattern, edit):
    def damage(folder):
        path = min(folder.glob(pattern))
        path.write_bytes(edit(path.read_bytes()))

    return damage


def exported_losses(origin, out, batch):
    """Each token's loss in the export of `origin`."""
    from attnres_train.huggingface.shipped.modeling_attnres import AttnResForCausalLM

    assert export(origin, out, "--tokenizer", "bytes") == 0
    logits = AttnResForCausalLM.from_pretrained(out)(torch.as_tensor(batch["tokens"])).logits
    return torch.nn.functional.cross_entropy(logits.mT, torch.as_tensor(batch["labels"]), reduction="none")
