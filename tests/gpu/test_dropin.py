"""The AttnRes module on its fused kernels against the same module in plain torch, and megatron-core's example."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from attnres_train import AttnRes
from gpu.helpers import slow_on_a_cpu
from small import assert_close

HIDDEN, SUBLAYERS = 96, 8
EXAMPLE = Path(__file__).parents[2] / "examples" / "megatron" / "pretrain.py"


class Model(nn.Module):
    def __init__(self, kernels, recomputes=False):
        super().__init__()
        torch.manual_seed(0)
        self.depth, self.recomputes = AttnRes(HIDDEN, SUBLAYERS, 3, kernels=kernels), recomputes
        self.norms = nn.ModuleList(nn.RMSNorm(HIDDEN, 1e-5) for _ in range(SUBLAYERS + 1))
        self.sublayers = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(SUBLAYERS))
        nn.init.normal_(self.depth.queries, std=0.1)

    def forward(self, embedding):
        stream = self.depth.start(embedding)
        for i in range(SUBLAYERS):
            stream = checkpoint(self.run, i, stream, use_reentrant=False) if self.recomputes else self.run(i, stream)
        return stream.read(self.norms[-1])

    def run(self, number, stream):
        stream.write(self.sublayers[number](stream.read(self.norms[number])))
        return stream


def gradients(model, embedding):
    return dict(enumerate(torch.autograd.grad(model(embedding).float().sin().sum(), list(model.parameters()))))


@slow_on_a_cpu
@pytest.mark.parametrize("way", ["eager", "checkpointed", "compiled", "autocast"])
def test_the_fused_kernels_give_the_plain_gradients(device, way):
    if device == "cpu" and way in ("compiled", "autocast"):
        pytest.skip("Triton's interpreter cannot do this")
    plain, fused = Model("torch").to(device), Model("triton", way == "checkpointed").to(device)
    embedding = torch.randn(2, 5, HIDDEN, device=device)
    with torch.autocast(device, torch.bfloat16, enabled=way == "autocast"):
        found = gradients(torch.compile(fused, fullgraph=True) if way == "compiled" else fused, embedding)
    assert_close(
        found, gradients(plain, embedding), 2**-4 if way == "autocast" else 5e-5
    )  # bf16 rounds dozens of times


@slow_on_a_cpu
def test_the_example_for_megatron_core_learns(device):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    printed = subprocess.check_output([*launch, EXAMPLE, "--steps=5"], text=True, timeout=200)
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", printed)]
    assert losses[-1] < losses[0] - 0.2
