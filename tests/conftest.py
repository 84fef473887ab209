"""The fixtures that several files share, and the environment that they need."""

import gc
import os
import textwrap

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this when it is first imported, and megatron-core imports it.
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or run.device=auto would refuse a GPU that this torch cannot use
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"

import precompose  # noqa: F401
from attnres_train.commands.main import main
from kernel_fixtures import bfloat16, poisoned_memory  # noqa: F401
from ranks import run_command
from small import HYBRID, SMALL


def pytest_collection_finish():
    gc.freeze()  # or every full collection would go through all that the test files have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Real text: a module of the standard library, as bytes."""
    prefix = tmp_path_factory.mktemp("data") / "text"
    assert main(["prepare", textwrap.__file__, "--out", str(prefix), "--workers", "1"]) == 0
    return prefix


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train_words(corpus, tmp_path):
    """The words of an `attnres train` command that writes to `tmp_path / name`."""

    def words(overrides="", name="run"):
        common = f"{SMALL} train.steps=6 optim.warmup_steps=2 log.every=1 eval.every=3 eval.batches=2"
        if "_batch" not in overrides:  # at this size, a step's time goes by the number of its microbatches
            common += " train.micro_batch=2"
        return ["train", *common.split(), f"data.paths=[{corpus}]", f"run.dir={tmp_path / name}", *overrides.split()]

    return words


@pytest.fixture
def train(train_words):
    """Runs that command on real ranks, checks that each exits with `code`, and returns the first's outcome."""

    def run(world, overrides="", name="run", code=0, before=None):
        outcomes = run_command(world, *train_words(overrides, name), before=before)
        assert [outcome.code for outcome in outcomes] == [code] * world, outcomes
        assert len({outcome.stderr for outcome in outcomes}) == 1 or code == 0
        return outcomes[0]

    return run


@pytest.fixture(scope="session")
def trained_run(corpus, tmp_path_factory):
    """Saved by a pipeline, a layout that inference never has."""
    run = tmp_path_factory.mktemp("trained") / "run"
    keys = (
        f"{SMALL} {HYBRID} parallel.pp=2 train.steps=8 train.micro_batch=4 optim.warmup_steps=1 optim.lr=0.01 "
        f"eval.batches=2 diagnostics.every=0 data.val_fraction=0.02 data.paths=[{corpus}] run.dir={run}"
    )
    assert [outcome.code for outcome in run_command(2, "train", *keys.split())] == [0, 0]
    return run


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    from exported import exports_in  # it needs the hf extra, which other tests do without

    base = tmp_path_factory.getbasetemp()
    return exports_in(base.parent if "PYTEST_XDIST_WORKER" in os.environ else base)  # made once for all workers
