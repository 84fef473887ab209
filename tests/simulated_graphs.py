"""The rules of CUDA graphs on a CPU, for tests. It says nothing about speed.

A capture records operations with their addresses and their numbers, and a replay runs those and no Python. It fails on
what would spoil a real graph: a wait for the device, a copy from the host, or memory that has been freed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from attnres_parallel.runtime.graphs import GraphPool, borrowed
from attnres_train.training import engine

_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COPYING = ("_allgather_base_", "_reduce_scatter_base_")


class CaptureError(RuntimeError):
    """A CUDA graph could not do this."""


class _Launch(NamedTuple):
    operator: Any
    args: Any
    kwargs: Any
    result: Any


class SimulatedPool(TorchDispatchMode, GraphPool):
    """Stands in for `GraphPool`. Inductor's kernels would pass it by, so chains must stay uncompiled."""

    replays = 0  # of all graphs

    def __init__(self, device: torch.device) -> None:
        TorchDispatchMode.__init__(self)
        self._launches: list[_Launch] | None = None
        self._memory: dict[int, UntypedStorage] = {}  # all that captures have allocated, by address
        self._in_use: set[int] = set()
        self._outside: dict[int, StorageWeakRef] = {}  # what the graph uses of other memory
        self._before: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}

    @contextmanager
    def on_its_stream(self) -> Iterator[None]:
        # On a CPU these pass by the dispatcher.
        waits: dict[str, Any] = {name: self._refused(getattr(Tensor, name)) for name in ("tolist", "numpy", "cpu")}
        with self, patch.multiple(Tensor, **waits):
            yield

    def make_room(self) -> None:
        """A CPU's allocator keeps nothing."""

    def begin(self) -> None:
        self._launches = []
        self._outside = {}

    def end(self) -> Callable[[], None]:
        launches, outside, self._launches = self._launches or [], self._outside, None
        with _disable_current_modes():
            while self._before:  # a capture runs nothing
                storage, values = self._before.popitem()[1]
                storage.copy_(values)
        freed = [address for address in self._in_use if torch._C._storage_Use_Count(self._memory[address]._cdata) == 1]
        self._in_use.difference_update(freed)

        @torch.no_grad()
        def replay() -> None:
            if any(storage.expired() for storage in outside.values()):
                raise CaptureError("a graph uses memory that has been freed since its capture")
            SimulatedPool.replays += 1
            for launch in launches:
                _repeat(launch)
            for address in freed:  # a real pool hands it to later graphs
                self._memory[address].fill_(0xFF)  # type: ignore[attr-defined]

        return replay

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._launches is None or operator.namespace == "profiler" or operator._opname == "set_":
            return operator(*args, **kwargs)
        if operator is torch.ops.aten.lift_fresh.default and not args[0].ndim:  # a number, as in `tensor[mask] = 0`
            self._adopt(args[0].untyped_storage(), is_constant=True)
            return args[0]
        if _WAITS & set(operator.tags) or operator is torch.ops.aten.lift_fresh.default:
            raise CaptureError(f"{operator} waits for the device, or copies from the host")
        # gloo ends a collective with a copy out of its own buffer, which it makes again in a replay.
        follows_gloo = any(launch.operator._opname in _COPYING for launch in self._launches[-1:])
        if operator.is_view or (follows_gloo and operator._opname == "copy_"):
            return operator(*args, **kwargs)
        for storage in _storages((args, kwargs)):
            if (address := storage.data_ptr()) not in self._memory and address not in self._outside:
                self._outside[address] = StorageWeakRef(storage)
                self._before[address] = storage, storage.clone()
        result = operator(*args, **kwargs)
        for storage in _storages(result):
            if storage.data_ptr() not in self._outside:
                self._adopt(storage)
        self._launches.append(_Launch(operator, *tree_map_only(Tensor, borrowed, (args, kwargs, _tensors_of(result)))))
        return result

    def _adopt(self, storage: UntypedStorage, is_constant: bool = False) -> None:
        if storage.data_ptr() not in self._memory:
            self._memory[storage.data_ptr()] = storage
            if not is_constant:
                self._in_use.add(storage.data_ptr())

    def _refused(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def checked(tensor: Tensor) -> Any:
            if self._launches is not None:
                raise CaptureError(f"{method.__name__} waits for the device")
            return method(tensor)

        return checked


def simulate_graphs() -> None:
    """From now on, this process takes `train.fast_paths=[cuda_graphs]` on a CPU."""
    patch.object(engine, "GraphPool", SimulatedPool).start()
    patch("attnres_train.training.device.require_fast_paths", lambda *_: None).start()


def _repeat(launch: _Launch) -> None:
    result = launch.operator(*launch.args, **launch.kwargs)
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.ScriptObject):
            dist.Work.unbox(leaf).wait()
    for recorded, new in zip(launch.result, _tensors_of(result), strict=True):
        if new.data_ptr() != recorded.data_ptr():
            recorded.copy_(new)


def _tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storages(tree: Any) -> list[UntypedStorage]:
    return [tensor.untyped_storage() for tensor in _tensors_of(tree) if tensor.numel()]
