"""Lets activation checkpointing run a function again that has read and written a stream.

The function gets the same stream, which has moved on by then. So the first read inside each checkpoint keeps the
stream's state under its norm, and after the head's read, a read with that norm goes back there.
"""

from collections import Counter
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

State = TypeVar("State")


class CheckpointStarts(Generic[State]):
    """The states at which the checkpoints of one forward pass begin."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[int, State]] = {}
        self._norms: list[object] = []  # of each read so far, which also keeps their ids apart
        self._checkpoint: object = None  # that the latest read was in
        self._is_finished = False

    def is_inside_checkpoint(self) -> bool:
        return _checkpoint() is not None

    def begins_checkpoint(self, norm: object) -> bool:
        return id(norm) in self._kept if self._is_finished else _checkpoint() is not self._checkpoint

    def keep(self, norm: object, read: int, state: State) -> None:
        """Without the graph, which holds the checkpoint, which holds the stream."""
        detached = tree_map_only(Tensor, lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), state)
        self._kept[id(norm)] = read, detached

    def note(self, norm: object, is_last: bool) -> None:
        """After each read."""
        if not self._is_finished:
            self._norms.append(norm)
            self._checkpoint = None if is_last else _checkpoint()
            self._is_finished = is_last

    def rewind(self, norm: object) -> tuple[int, State] | None:
        """The read and the state to go back to, if this read begins a recomputation."""
        if not (self._is_finished and id(norm) in self._kept and self.is_inside_checkpoint()):
            return None
        if Counter(map(id, self._norms))[id(norm)] > 1:
            raise RuntimeError(
                "A checkpointed function is recognised by the norm of its first read, so that must be its own: "
                "stream.read(self.norm). Or checkpoint the sublayer alone: stream.write(checkpoint(f, stream.read()))."
            )
        return self._kept[id(norm)]


def _checkpoint() -> object:
    """Each checkpoint takes the tensors that are saved inside it with a hook of its own."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks and hooks[0]
