"""The AttnRes module on its fused kernels against the same module in plain torch, and megatron-core's example."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from attnres_train import AttnRes, Stream

HIDDEN, SUBLAYERS = 96, 8
TOLERANCES = {torch.float32: 5e-5, torch.bfloat16: 2**-4}  # bf16 rounds a few dozen times on the way
EXAMPLE = Path(__file__).parents[2] / "examples" / "megatron" / "pretrain.py"


class _Model(nn.Module):
    def __init__(self, depth: AttnRes) -> None:
        super().__init__()
        self.depth = depth
        self.norms = nn.ModuleList(nn.RMSNorm(HIDDEN, 1e-5) for _ in range(SUBLAYERS + 1))
        self.sublayers = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in range(SUBLAYERS))
        self.recomputes = False

    def forward(self, embedding: Tensor) -> Tensor:
        stream = self.depth.start(embedding)
        for number in range(SUBLAYERS):
            arguments = number, stream
            stream = (
                checkpoint(self._run, *arguments, use_reentrant=False) if self.recomputes else self._run(*arguments)
            )
        return stream.read(self.norms[-1])

    def _run(self, number: int, stream: Stream) -> Stream:
        stream.write(self.sublayers[number](stream.read(self.norms[number])))
        return stream


def check(device: torch.device) -> bool:
    torch.manual_seed(0)
    plain = _Model(AttnRes(HIDDEN, SUBLAYERS, 3, kernels="torch")).to(device)
    nn.init.normal_(plain.depth.queries, std=0.1)
    fused = copy.deepcopy(plain)
    fused.depth = AttnRes(HIDDEN, SUBLAYERS, 3, kernels="triton", device=device)
    fused.load_state_dict(plain.state_dict())
    embedding = torch.randn(2, 5, HIDDEN, device=device)
    expected = _gradients(plain, embedding)
    passed = True
    for way in ("eager", "checkpointed", *(("compiled", "autocast") if device.type == "cuda" else ())):
        fused.recomputes = way == "checkpointed"
        with torch.autocast(device.type, torch.bfloat16, enabled=way == "autocast"):
            found = _gradients(torch.compile(fused, fullgraph=True) if way == "compiled" else fused, embedding)
        error = max(float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True))
        ok = error <= TOLERANCES[torch.bfloat16 if way == "autocast" else torch.float32]
        print(f"{way}: {error:.1e} {'ok' if ok else 'FAILED'}")
        passed &= ok
    return passed & _megatron_learns()


def _gradients(model: nn.Module | object, embedding: Tensor) -> tuple[Tensor, ...]:
    assert isinstance(model, nn.Module)
    return torch.autograd.grad(model(embedding).float().sin().sum(), list(model.parameters()))


def _megatron_learns() -> bool:
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", str(EXAMPLE), "--steps=5"]
    done = subprocess.run([sys.executable, *launch], capture_output=True, text=True, timeout=200, check=False)
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", done.stdout)]
    ok = done.returncode == 0 and losses[-1] < losses[0] - 0.2
    print(f"megatron-core: {losses} ok" if ok else f"megatron-core: FAILED\n{done.stdout}{done.stderr}")
    return ok
