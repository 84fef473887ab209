"""Training runs for the checks."""

import sysconfig

import pytest

from gpu.helpers import TINY, attnres
from small import metrics_of

COMMON = (
    "model.head_dim=128 train.dtype=bfloat16 train.seq_len=512 train.global_batch=4 train.micro_batch=1 train.steps=8 "
    "optim.warmup_steps=4 log.every=1 eval.every=3 eval.batches=1 wandb.mode=disabled run.share_gpus=true"
)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """The standard library's modules, as bytes."""
    prefix = tmp_path_factory.mktemp("data") / "text"
    attnres(f"prepare {sysconfig.get_path('stdlib')}/*.py --out {prefix} --workers 1")
    return prefix


@pytest.fixture
def run(device, text, tmp_path):
    """Trains in `tmp_path / name`, in bf16, and returns each step's metrics. On a CPU, `tiny` shrinks the run."""

    def train(name, keys="", ranks=1, before=None, tiny=TINY):
        place = f"run.device={device} data.paths=[{text}] run.dir={tmp_path / name}"
        attnres(f"train {COMMON} {keys} {tiny if device == 'cpu' else ''} {place}", ranks, before)
        return list({row["step"]: row for row in metrics_of(tmp_path / name)}.values())

    return train
