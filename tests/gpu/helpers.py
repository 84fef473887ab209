"""What the checks share: their devices, comparisons with float64, and the command line on real ranks."""

import pytest
import torch

from attnres_train.kernels.documents import Documents
from ranks import run_command
from simulated_graphs import simulate_graphs
from small import assert_close

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
# Beside a GPU, Triton's interpreter is off.
_WITHOUT_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs this test")
each_device = pytest.mark.parametrize("device", [pytest.param("cpu", marks=_WITHOUT_GPU), GPU])
slow_on_a_cpu = pytest.mark.parametrize("device", [pytest.param("cpu", marks=[_WITHOUT_GPU, pytest.mark.slow]), GPU])

TINY = "model.layers=2 model.moe.experts=4 model.head_dim=16 train.seq_len=16"


def drawing(dtype, device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def documents_of(sequences, positions, device, length=77):
    starts = torch.arange(sequences * positions).view(sequences, -1) % length == 13
    return Documents.starting_at(starts, torch.device(device))


def with_gradients(function, inputs, doutput):
    """The output, and each input's gradient under that input's name."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs.values()]
    output = function(*leaves)
    gradients = torch.autograd.grad(output, leaves, doutput.to(output.dtype))
    return {"output": output.detach(), **dict(zip(inputs, gradients, strict=True))}


def assert_equals_float64(kernel, exact, inputs, doutput, tolerance):
    """Returns what the kernel gave."""
    found = with_gradients(kernel, inputs, doutput)
    wide = {name: tensor.double() for name, tensor in inputs.items()}
    assert_close(found, with_gradients(exact, wide, doutput), tolerance)
    return found


def attnres(words, ranks=1, before=None):
    """What the first rank printed, of a command that must succeed."""
    outcomes = run_command(ranks, *words.split(), before=before, timeout=850)
    assert not any(outcome.code for outcome in outcomes), outcomes
    return outcomes[0].stdout


def verify(keys, device, ranks=4, before=None):
    attnres(
        f"verify model.layers=5 residual.block_size=3 run.device={device} run.share_gpus=true {keys}", ranks, before
    )


def graphs_on(device):
    """For `before`. A CPU has only simulated graphs."""
    return simulate_graphs if device == "cpu" else None


def losses_of(rows):
    return {(row["step"], name): row[name] for row in rows for name in ("loss", "val_loss") if name in row}
