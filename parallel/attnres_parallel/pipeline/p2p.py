"""Moves a pass's results to the pass that consumes them, on this rank or another."""

from collections import defaultdict, deque
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from attnres_parallel.pipeline.orders import Compute
from attnres_parallel.pipeline.program import Message
from attnres_parallel.runtime.graphs import between_graphs
from attnres_parallel.runtime.groups import Groups
from attnres_parallel.runtime.waits import waiting_for


class P2PCommunicator:
    """Holds each message from the pass that makes it until the pass that takes it, or until it has been sent.

    Sends, receives and waits stay outside CUDA graphs, since a transfer outlasts the pass that it follows.
    """

    def __init__(self, groups: Groups, shape: tuple[int, int], dtype: torch.dtype) -> None:
        self.bytes_sent = 0
        self._groups = groups
        self._shape = shape
        self._dtype = dtype
        self._mailbox: dict[Compute, list[Tensor]] = {}
        self._sent: dict[Compute, int] = {}  # how many of a message's tensors have been posted
        self._travelling: set[Compute] = set()
        self._transfers: dict[Compute, deque[dist.Work | None]] = defaultdict(deque)

    def __len__(self) -> int:
        return len(self._mailbox)

    def put(self, consumer: Compute, tensors: list[Tensor]) -> None:
        """The message's first tensors, or all. A consumer on this rank takes them back out. Others need a send."""
        held = self._mailbox.setdefault(consumer, [])
        held += [tensor.detach().contiguous() for tensor in tensors[len(held) :]]

    def take(self, consumer: Compute, leaving: int = 0) -> list[Tensor]:
        """Returns all that is left of the message, but its last `leaving` tensors."""
        tensors = self._mailbox.pop(consumer)
        count = len(tensors) - leaving
        if consumer in self._travelling:
            between_graphs(partial(self._wait, consumer, count))
        if leaving:
            self._mailbox[consumer] = tensors[count:]
        else:
            self._travelling.discard(consumer)
        return tensors[:count]

    def send(self, message: Message, is_whole: bool = True) -> None:
        """Posts what has been put since the last call."""
        tensors = self._mailbox[message.consumer]
        posted = self._sent.pop(message.consumer, 0)
        # The receiver allocates from the plan alone, and NCCL would not notice a mismatch.
        found = [(tensor.shape, tensor.dtype) for tensor in tensors]
        if found != [(self._shape, self._dtype)] * (message.tensors if is_whole else len(tensors)):
            raise RuntimeError(f"{message} was planned as {self._shape} {self._dtype}, but holds {found}")
        if not is_whole:
            self._sent[message.consumer] = len(tensors)
        if posted < len(tensors):
            self._travelling.add(message.consumer)
            between_graphs(partial(self._post_sends, message), *tensors[posted:])

    def receive(self, message: Message) -> None:
        device = self._groups.device
        buffers = [torch.empty(self._shape, dtype=self._dtype, device=device) for _ in range(message.tensors)]
        self._mailbox[message.consumer] = buffers
        self._travelling.add(message.consumer)
        between_graphs(partial(self._post_receives, message), *buffers)

    def release(self, message: Message) -> None:
        self.take(message.consumer)

    def _post_sends(self, message: Message, *tensors: Tensor) -> None:
        group = self._channel(message)
        self._transfers[message.consumer] += [
            dist.isend(tensor, group=group, group_dst=1 - group.rank()) for tensor in tensors
        ]
        self.bytes_sent += sum(tensor.nbytes for tensor in tensors)

    def _post_receives(self, message: Message, *buffers: Tensor) -> None:
        group = self._channel(message)
        self._transfers[message.consumer] += [
            dist.irecv(buffer, group=group, group_src=1 - group.rank()) for buffer in buffers
        ]

    def _wait(self, consumer: Compute, count: int) -> None:
        for _ in range(count):
            transfer = self._transfers[consumer].popleft()
            assert transfer is not None
            with waiting_for("a hop"):
                transfer.wait()

    def _channel(self, message: Message) -> dist.ProcessGroup:
        return self._groups.hops[message.sender, message.receiver]
