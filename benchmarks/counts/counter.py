"""Counts launches, bytes and waits for the device, while the real code runs on tensors that have no memory.

A launch is taken to move each of its tensors once. Caches can make that less, and a poor kernel more.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from functorch.compile import aot_function, make_boxed_func, min_cut_rematerialization_partition
from torch import Tensor
from torch._inductor.decomposition import select_decomp_table
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from attnres_parallel.runtime.fusion import set_compiler
from attnres_train.kernels.experts import kernels as expert_kernels

_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_record_function", "lift_fresh")
_OVERWRITING = ("copy_", "_foreach_copy_", "zero_", "fill_")
_ROW_LOOKUPS = ("index_select", "embedding", "gather")
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_grouped_mm")
_WAITING = ("_local_scalar_dense", "nonzero", "bincount", "masked_select")
_TENSOR = object()  # its place among a chain's other arguments
_HOST_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


@dataclass
class Work:
    launches: int = 0
    bytes: int = 0


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.work: dict[str, Work] = defaultdict(Work)  # by operator, kernel or chain
        self.waits = 0
        self._chains: dict[Any, Callable[..., Any]] = {}

    @contextmanager
    def counting(self, compiled: bool) -> Iterator[None]:
        """With `compiled`, each direction of a fusable chain counts as one launch; Inductor makes one or two."""
        self.work.clear()
        self.waits = 0
        set_compiler(self._compile if compiled else None)
        launcher = lambda kernel, _: lambda *tensors, **__: self._add_triton(kernel.fn, tensors)  # noqa: E731
        try:
            with patch.object(KernelInterface, "__getitem__", launcher), self:
                yield
        finally:
            set_compiler(None)

    def total(self, products: bool) -> Work:
        chosen = [work for name, work in self.work.items() if name.startswith("product") == products]
        return Work(sum(work.launches for work in chosen), sum(work.bytes for work in chosen))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if operator.namespace == "attnres":  # down to its launches
            with self:
                return operator.redispatch(_HOST_KERNELS, *args, **kwargs)
        on_device = any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves(args))
        if on_device and (name in _WAITING or kwargs.get("device") == torch.device("cpu")):
            self.waits += 1
            made_up = torch.arange(args[0].numel(), dtype=args[0].dtype).view(args[0].shape)  # a leading flag is down
            return 1.0 if name == "_local_scalar_dense" else made_up
        result = operator(*args, **kwargs)
        if not (operator.is_view or name.startswith(_NO_KERNEL)):
            read = [result, *args[1:]] if name in _ROW_LOOKUPS else args[name in _OVERWRITING or "like" in name :]
            is_product = name in _PRODUCTS or "attention" in name
            written = args[0] if name.startswith("_foreach") else result
            self._add(f"product {name}" if is_product else name, read, written)
        return result

    def _add_triton(self, kernel: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        if kernel.__module__ != expert_kernels.__name__:
            self._add(kernel.__name__, arguments)
            return
        is_accumulating = kernel.__name__.startswith("accumulate")  # and so writes what it has read
        self._add(f"product {kernel.__name__}", arguments, arguments[:is_accumulating])

    def _add(self, name: str, *groups: Any) -> None:
        """A tensor that is in two groups, read and written, counts twice."""
        distinct = [{id(leaf): leaf for leaf in tree_leaves(group) if isinstance(leaf, Tensor)} for group in groups]
        tensors = [tensor for group in distinct for tensor in group.values() if tensor.is_meta]
        if tensors:
            self.work[name].launches += 1
            self.work[name].bytes += sum(map(_bytes, tensors))

    def _compile(self, chain: Callable[..., Any]) -> Callable[..., Any]:
        """Split into forward and backward as Inductor would, since that decides which tensors each one moves."""

        def one_launch(graph: torch.fx.GraphModule, _: Any) -> Any:
            def run(*inputs: Any) -> Any:
                with _disable_current_modes():
                    outputs = graph(*inputs)
                given = {tensor.untyped_storage() for tensor in inputs if isinstance(tensor, Tensor)}
                new = [output for output in outputs if output is not None and output.untyped_storage() not in given]
                self._add(f"chain {chain.__name__.lstrip('_')}", inputs, new)
                return outputs

            return make_boxed_func(run)

        def call(*arguments: Any) -> Any:
            facts = [(a.shape, a.dtype, a.requires_grad) if isinstance(a, Tensor) else a for a in arguments]
            key = chain, torch.is_grad_enabled(), *facts
            constants = [_TENSOR if isinstance(a, Tensor) else a for a in arguments]
            if key not in self._chains:
                self._chains[key] = aot_function(
                    partial(_call, chain, constants),
                    one_launch,
                    one_launch,
                    min_cut_rematerialization_partition,
                    select_decomp_table(),
                )
            set_compiler(None)  # one chain may call another
            with _disable_current_modes():
                result = self._chains[key](*(a for a in arguments if isinstance(a, Tensor)))
            set_compiler(self._compile)
            return result

        return call


def _call(chain: Callable[..., Any], constants: list[Any], *tensors: Tensor) -> Any:
    remaining = iter(tensors)
    return chain(*(next(remaining) if constant is _TENSOR else constant for constant in constants))


def _bytes(tensor: Tensor) -> int:
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(sizes).numel() * tensor.element_size()
