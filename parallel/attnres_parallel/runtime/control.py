"""Decisions that all ranks take alike. They travel on the host, and never wait for a GPU."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from attnres_parallel.runtime.errors import InputError, RunError

T = TypeVar("T")

NEVER = timedelta(days=7)  # the timeout of collectives: the watchdog ends a stuck job sooner, and says why


def own_group(partition: list[list[int]], backend: str, max_ctas: int | None = None) -> dist.ProcessGroup:
    """All ranks call this together, and each makes one group: its own part's, or else one of itself alone.

    torch names such a group by its ranks and by how many groups the rank has made, so that count must stay in step.
    `max_ctas` limits the SMs that one of its NCCL kernels takes.
    """
    rank = dist.get_rank()
    members = next((part for part in partition if rank in part), [rank])
    options = _nccl_options(max_ctas) if backend == "nccl" else None
    return dist.new_group(members, timeout=NEVER, backend=backend, pg_options=options, use_local_synchronization=True)


def _nccl_options(max_ctas: int | None) -> Any:
    # At equal priority, a GEMM that is launched behind a collective can take every SM first.
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = NEVER  # torch warns if this differs from the group's
    if max_ctas:
        options.config.max_ctas = max_ctas
    return options


@dataclass(frozen=True)
class Control:
    """Small collectives on Python values, over a gloo group."""

    group: dist.ProcessGroup

    @classmethod
    def among(cls, jobs: list[list[int]]) -> "Control":
        """For the one of `jobs` that has this rank."""
        return cls(own_group(jobs, "gloo"))

    @property
    def rank(self) -> int:
        return self.group.rank()

    def largest(self, number: int) -> int:
        numbers = torch.tensor(number)
        dist.all_reduce(numbers, dist.ReduceOp.MAX, self.group)
        return int(numbers)

    def gather_on_first_rank(self, value: T) -> list[T]:
        """The other ranks get an empty list."""
        values: list[Any] = [None] * self.group.size() if self.rank == 0 else []
        dist.gather_object(_pickled(value), values or None, group=self.group, group_dst=0)
        return list(map(pickle.loads, values))

    def from_rank(self, rank: int, value: T) -> T:
        values = [_pickled(value) if self.rank == rank else b""]
        dist.broadcast_object_list(values, group=self.group, group_src=rank)
        return value if self.rank == rank else cast(T, pickle.loads(values[0]))

    @contextmanager
    def error_guard(self) -> Iterator[None]:
        """If the body fails on any rank, all ranks raise one error. The body must hold no collective."""
        failure: Any = None
        try:
            yield
        except (InputError, RunError) as error:
            failure = error
        self.raise_any(failure)

    def raise_any(self, failure: Any) -> None:
        """All ranks raise one rank's error, if any has one."""
        if (failed_rank := self.largest(self.rank if failure else -1)) >= 0:
            raise self.from_rank(failed_rank, failure)


class _Pickler(pickle.Pickler):
    """Pickles tensors as their bytes. torch's own way takes ten times as long, and megatron-core 0.21 breaks it."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            return _tensor_from, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape), value.device)
        return NotImplemented


def _tensor_from(raw: Any, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = raw
    return tensor.to(device)


def _pickled(value: object) -> bytes:
    """torch's object collectives take no pickler. They pickle these bytes again, at the cost of a copy."""
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()
