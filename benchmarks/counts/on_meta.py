"""The product's own step and residual path, with a GPU's kernels, on the meta device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor

from attnres_parallel.runtime.groups import make_groups
from attnres_parallel.runtime.world import joined
from attnres_train.kernels import attention
from attnres_train.kernels.choice import DepthKernels, triton_kernels
from attnres_train.kernels.fast_paths import DEFAULT_FAST_PATHS, FastPaths
from attnres_train.kernels.fused import inputs
from attnres_train.residual.schemes import block
from attnres_train.schema.config import Config
from attnres_train.training.engine import Engine
from benchmarks.speed import residual_path
from benchmarks.speed.whole_step import step_of

META = torch.device("meta")


@contextmanager
def with_gpu_kernels() -> Iterator[None]:
    with (
        joined(torch.device("cpu"), 60),
        patch.object(block, "choose_kernels", _depth_kernels),
        patch.object(residual_path, "choose_kernels", _depth_kernels),
        patch.object(inputs, "INTERPRETER_DTYPES", inputs.GPU_DTYPES),
        patch.object(attention, "scaled_dot_product_attention", _fused_attention),
        patch.dict(DEFAULT_FAST_PATHS, meta=DEFAULT_FAST_PATHS["cuda"]),
        patch("torch.optim.adam._fused_adam", _fused_adam),
    ):
        yield


def whole_step(config: Config) -> Callable[[], object]:
    layout = config.layout(1)
    return step_of(Engine(config, layout, make_groups(layout, META)))


def _depth_kernels(
    choice: str, device: torch.device, dtype: torch.dtype, paths: FastPaths = frozenset()
) -> DepthKernels:
    return triton_kernels(paths)


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, enable_gqa: bool) -> Tensor:
    """The meta device has only the unfused form. This one stands for cuDNN's."""
    output: Tensor = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, is_causal)[0]
    return output


def _fused_adam(*lists: list[Tensor], **_: object) -> None:
    """It refuses the meta device. The weights and both moments are read and written, and the gradients read."""
    weights, gradients, means, squares = lists[:4]
    torch._foreach_add_([*weights, *means, *squares], 0.0)
    gradients[0].sum()
