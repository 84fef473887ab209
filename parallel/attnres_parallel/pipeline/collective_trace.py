"""Records the collectives and hops that a rank really posts, and any use of their buffers meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from attnres_parallel.pipeline.check import Post
from attnres_parallel.pipeline.program import ScheduleError

_PRODUCTS = ("mm", "addmm", "addmm_", "_grouped_mm", "accumulate_weight_gradient")


class TracedCollective(NamedTuple):
    """A collective or a p2p transfer that this rank has started."""

    post: Post
    elements: int  # of its largest buffer
    products: list[str]  # that were launched before the wait for it


class _Flight(NamedTuple):
    """The buffers of one that has not been waited for."""

    posted: TracedCollective
    written: list[range]  # addresses
    read: list[range]


class CollectiveTrace(TorchDispatchMode):
    """`faults` names each use of a buffer in flight. Raising one would leave the other ranks waiting."""

    def __init__(self) -> None:
        super().__init__()
        self.posted: list[TracedCollective] = []
        self.faults: list[ScheduleError] = []
        self._flights: dict[dist.Work, _Flight] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """The body runs uncompiled, since compiled kernels would pass by unseen."""
        wait = dist.Work.wait

        def land(work: dist.Work, *arguments: Any) -> bool:
            self._flights.pop(work, None)
            return wait(work, *arguments)

        with self, patch.object(dist.Work, "wait", land), torch.compiler.set_stance("force_eager"):
            yield
        self.faults += [ScheduleError(f"nothing waits for {flight.posted.post}") for flight in self._flights.values()]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | (
            kwargs or {}
        )
        if operator.namespace == "c10d":
            return self._post(operator, named)
        if self._flights and not operator.is_view:
            changed = [
                argument.name
                for argument in operator._schema.arguments
                if argument.alias_info and argument.alias_info.is_write
            ]
            self._check(operator._opname, _addresses([named.get(name) for name in changed]), _addresses(named))
            for flight in self._flights.values() if operator._opname in _PRODUCTS else ():
                flight.posted.products.append(operator._opname)
        return operator(*args, **kwargs or {})

    def _post(self, operator: Any, named: dict[str, Any]) -> Any:
        """Each operator's first argument is what it writes, but for a send."""
        group = dist.ProcessGroup.unbox(named["process_group"])
        name = operator._opname
        ranks = dist.get_process_group_ranks(group)
        written = _addresses([] if name == "send" else next(iter(named.values())))
        read = _addresses(named)
        self._check(name, written, read)
        if name in ("send", "recv_"):
            pair = (group.rank(), named["dst"]) if name == "send" else (named["src"], group.rank())
            name = "hop"
            ranks = [ranks[place] for place in pair]
        elements = max(leaf.numel() for leaf in tree_leaves(named) if isinstance(leaf, Tensor))
        self.posted.append(TracedCollective(Post(name, group.group_name, tuple(ranks)), elements, []))
        result = operator(*named.values())
        if named.get("async_op", True):
            self._flights[dist.Work.unbox(tree_leaves(result)[-1])] = _Flight(self.posted[-1], written, read)
        return result

    def _check(self, name: str, written: list[range], used: list[range]) -> None:
        for flight in self._flights.values():
            if _meet(used, flight.written) or _meet(written, flight.read):
                self.faults.append(ScheduleError(f"{name} uses a buffer of {flight.posted.post}, which is in flight"))


def _addresses(tree: Any) -> list[range]:
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.numel()]
    lasts = [
        sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        for tensor in tensors
    ]
    return [
        range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)
        for tensor, last in zip(tensors, lasts, strict=True)
    ]


def _meet(first: list[range], second: list[range]) -> bool:
    return any(a.start < b.stop and b.start < a.stop for a in first for b in second)
