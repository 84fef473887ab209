"""Everything that we take from megatron-core. Importing it takes seconds, so check the input first."""

import warnings

import torch

from attnres_parallel.runtime.errors import InputError
from attnres_parallel.runtime.requirements import require_megatron

require_megatron()

try:  # megatron-core imports it if it is there, and expects no error but that it is missing
    import transformer_engine.pytorch  # noqa: F401
except ImportError:
    pass
except (AssertionError, OSError, RuntimeError) as error:
    raise InputError(f"Transformer Engine is installed, but does not load ({error}). Reinstall or remove it.") from None

with warnings.catch_warnings():
    # It warns that its optimizers and fused layers lack Transformer Engine and Apex. We use neither part.
    warnings.simplefilter("ignore")
    from megatron.core.model_parallel_config import ModelParallelConfig
    from megatron.core.parallel_state import RankGenerator
    from megatron.core.tensor_parallel import mappings
    from megatron.core.tensor_parallel.layers import VocabParallelEmbedding
    from megatron.core.tensor_parallel.mappings import (
        all_to_all,
        gather_from_sequence_parallel_region,
        reduce_scatter_to_sequence_parallel_region,
    )

# Its mappings call these by names that torch 2.13 deprecates, which a user can do nothing about.
warnings.filterwarnings("ignore", r".*(reduce_scatter_tensor|all_gather_into_tensor)` is deprecated", FutureWarning)

__all__ = [
    "ModelParallelConfig",
    "RankGenerator",
    "VocabParallelEmbedding",
    "all_to_all",
    "allocate_on",
    "gather_from_sequence_parallel_region",
    "reduce_scatter_to_sequence_parallel_region",
]


class _TorchOnCpu:
    """Stands in for `torch` in megatron-core's mappings, which allocate on `torch.cuda.current_device()`."""

    class cuda:
        """Names the CPU as the current device."""

        @staticmethod
        def current_device() -> str:
            return "cpu"

    def __getattr__(self, name: str) -> object:
        return getattr(torch, name)


def allocate_on(device: torch.device) -> None:
    """Make megatron-core's collectives work on this kind of device. `torch` itself is left alone."""
    mappings.torch = _TorchOnCpu() if device.type == "cpu" else torch
