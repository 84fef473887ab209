"""fla-core's KDA kernels in bf16 against our chunked form in float64. They take minutes to compile and tune."""

import torch

from attnres_train.kernels import delta_rule
from attnres_train.kernels.documents import Documents
from benchmarks.gpu_check.attention import HEADS, TOLERANCE, compare
from benchmarks.gpu_check.generation import check_model

SCAN_TOLERANCE = 4 * TOLERANCE  # the state is rounded again in every chunk


def check(device: torch.device) -> bool:
    kernels, positions, passed = delta_rule.choose_delta_rule(device, torch.bfloat16), 300, True
    starts = torch.arange(2 * positions).view(2, -1) % 77 == 13
    for documents in (None, Documents.starting_at(starts, device)):
        print(f"{kernels.name}{', documents apart' if documents else ''}:")
        q, k, v, decay = torch.randn(
            4, 2, positions, HEADS, 128 if device.type == "cuda" else 8, device=device
        ).bfloat16()
        small = [torch.rand(shape, device=device) for shape in [(2, positions, HEADS), (HEADS,), (q[0, 0].numel(),)]]
        inputs = [q, k, v, decay, small[0], small[1], small[2] - 4]
        passed &= compare("scan", kernels.scan, delta_rule.scan, inputs, documents, SCAN_TOLERANCE)
        inputs = [q.flatten(2), torch.randn(q[0, 0].numel(), 4, device=device).bfloat16()]
        passed &= compare("convolution", kernels.convolve, delta_rule.convolve, inputs, documents, TOLERANCE)
    return check_model(device, "[kda,mla]", "bfloat16") and passed
