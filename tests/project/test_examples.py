"""Each example, from the wheel, in a folder outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.huggingface.tokenizer import tokenizer_files

ROOT = Path(__file__).parents[2]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True, timeout=120)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    shutil.copytree(ROOT / "examples", folder / "examples")

    def run(*words):
        environment = os.environ | {"PYTHONPATH": str(folder / "site")}
        done = subprocess.run(
            [sys.executable, *map(str, words)], cwd=folder, env=environment, capture_output=True, text=True, timeout=200
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def assert_learns(printed):
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", printed)]
    assert losses[-1] < losses[0] - 0.2, printed


def test_any_model(python):
    assert_learns(python("examples/any_model.py"))


@pytest.mark.slow
def test_a_transformers_model(python, tmp_path):
    from families import family_model

    family_model("qwen3").save_pretrained(tmp_path)
    for name, content in tokenizer_files(load_tokenizer("bytes"), 264).items():
        (tmp_path / name).write_text(json.dumps(content))
    assert "def wrap(" in python("examples/transformers_model.py", tmp_path, tmp_path / "out")
    assert load_file(tmp_path / "out" / "model.safetensors")["model.layers.0.depth.queries"].any()


@pytest.mark.slow
def test_megatron_core(python, tmp_path):
    assert_learns(
        python(*TORCHRUN, "examples/megatron/pretrain.py", "--pp=2", "--vpp=2", "--steps=4", "--save", tmp_path)
    )
    assert (tmp_path / "step_00000004" / "metadata.json").exists()


def test_extending_the_trainer(python, corpus):
    keys = [
        f"data.paths=[{corpus}]",
        "train.steps=8",
        "train.seq_len=32",
        "optim.warmup_steps=1",
        "wandb.mode=disabled",
    ]
    assert_learns(python("-m", "attnres_train", "train", "-cn", "examples/extending/mine.yaml", *keys))
