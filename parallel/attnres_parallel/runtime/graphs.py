"""Replays a function's kernels as CUDA graphs, since launching them from Python can take longer than they do.

What must stay on the host, such as a pipeline's sends, goes through `between_graphs`. It ends one graph and begins the
next, so a recording is a list of graphs and host calls. They always run in the order of their capture, which lets
them share one memory pool and reuse memory just as the function itself would.
"""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Call = Callable[[], object]


class GraphPool:
    """Captures graphs that share their memory, and so must not run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _capturing_stream(device)
        self._handle = torch.cuda.graph_pool_handle()

    @contextmanager
    def on_its_stream(self) -> Iterator[None]:
        """Backward passes stay on this thread: only the thread that began a capture may end it."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), torch.autograd.set_multithreading_enabled(False):
            yield
        torch.cuda.current_stream().wait_stream(self._stream)

    def make_room(self) -> None:
        """Gives back the memory that the allocator has cached, which a pool cannot use."""
        gc.collect()  # also since an old graph that is destroyed during a capture would spoil it
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog and the thread that saves use CUDA meanwhile, which the default mode forbids.
        self._graph.capture_begin(self._handle, capture_error_mode="thread_local")

    def end(self) -> Call:
        """Returns what replays the kernels since `begin`. None of them has run."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # between two host calls
            self._graph.capture_end()
        return self._graph.replay


class Replay(Generic[T]):
    """Runs a function once, captures it at its second call, and then replays it. Without a pool it only runs it.

    The function must launch the same kernels every time and never wait for the device. Apart from its inputs, the
    tensors that it uses must keep their addresses.
    """

    def __init__(self, pool: GraphPool | None) -> None:
        self._pool = pool
        self._is_warm = False
        self._recording: _Recording[T] | None = None

    def __call__(self, function: Callable[..., T], *inputs: Tensor) -> T:
        """The next call may overwrite the result."""
        if self._pool is None:
            return function(*inputs)
        if not self._is_warm:  # compiling kernels and opening connections cannot be captured
            self._is_warm = True
            with self._pool.on_its_stream():
                return function(*inputs)
        if self._recording is None:
            self._recording = _Recording(self._pool, function, inputs)
        return self._recording.replay(inputs)


def between_graphs(action: Callable[..., object], *tensors: Tensor) -> None:
    """Calls `action(*tensors)`. During a capture it leaves the call to each replay."""
    if _Recording.current is None:
        action(*tensors)
    else:
        _Recording.current.interrupt(partial(action, *map(borrowed, tensors)))


def borrowed(tensor: Tensor) -> Tensor:
    """Returns a view of the same memory that does not hold it.

    Otherwise the pool could never reuse the buffers of a step's messages.
    """
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


class _Recording(Generic[T]):
    """The graphs and host calls of one function, with the tensors that they read and return."""

    current: "_Recording[object] | None" = None

    def __init__(self, pool: GraphPool, function: Callable[..., T], inputs: tuple[Tensor, ...]) -> None:
        self._pool = pool
        self._calls: list[Call] = []
        self._inputs = [tensor.clone() for tensor in inputs]
        pool.make_room()
        with pool.on_its_stream():
            pool.begin()
            _Recording.current = self  # type: ignore[assignment]
            try:
                self._result = function(*self._inputs)
            finally:
                _Recording.current = None
                self._calls.append(pool.end())

    def interrupt(self, call: Call) -> None:
        self._calls += [self._pool.end(), call]
        self._pool.begin()

    def replay(self, inputs: tuple[Tensor, ...]) -> T:
        for kept, given in zip(self._inputs, inputs, strict=True):
            kept.copy_(given)
        for call in self._calls:
            call()
        return self._result


@cache
def _capturing_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs: cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
