"""One forward pass through depth, read by read. Shapes: T tokens, H hidden, R reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from attnres_train.dropin.replay import CheckpointStarts
from attnres_train.kernels import plain

Kernels = Literal["auto", "triton", "torch"]
Norm = Callable[[Tensor], Tensor]
READS_OF_A_LAYER = 2


@dataclass(frozen=True)
class Depth:
    """What all passes through one model have in common."""

    hidden: int
    sublayers: int
    block_size: int
    eps: float = 1e-5
    like_sum: bool = False
    kernels: Kernels = "auto"

    def __post_init__(self) -> None:
        for name in ("hidden", "sublayers", "block_size"):
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise ValueError(f"{name}={value!r} must be a whole number of at least 1.")
        if not self.eps > 0:
            raise ValueError(f"eps={self.eps!r} must be above 0.")
        if self.kernels not in ("auto", "triton", "torch"):
            raise ValueError(f"kernels={self.kernels!r} must be 'auto', 'triton' or 'torch'.")

    def sources(self, read: int) -> int:
        """The embedding, the finished blocks, and the partial sum if there is one."""
        return 1 + -(-read // self.block_size)

    def is_inside_block(self, read: int) -> bool:
        return read % self.block_size > 0 and read < self.sublayers


class FusibleNorm(NamedTuple):
    """An RMSNorm that the depth kernel can apply itself."""

    gain: Tensor
    eps: float


class _Uncast:
    """Hides a float32 tensor from wrappers, such as FSDP's, that cast all of a layer's inputs to bf16."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class State(NamedTuple):
    """A stream's tensors, each [T, H] unless marked."""

    queries: Tensor  # [R, H]: of the next read and those after it, times their key gains
    blocks: tuple[Tensor, ...]
    partial: Tensor | None = None
    update: Tensor | None = None  # the latest output, which the next read adds to the partial sum
    ready: tuple[tuple[Tensor, _Uncast], ...] = ()  # phase 1's mix and log-sum-exp [T] for each of the next reads


@dataclass(eq=False, repr=False)
class Stream:
    """Stands in for the residual stream of one forward pass. `AttnRes.start` makes one.

    Each sublayer calls `read` and then `write`. One more `read` gives the head's input.
    """

    _state: State | None  # until the last read
    _next: int  # the number of the next read
    _awaits_write: bool
    _pass: _Pass

    @classmethod
    def _at(cls, depth: Depth, read: int, sources: Sequence[Tensor], queries: Tensor) -> Stream:
        """Takes up a pass before `read`, for as many reads as there are `queries`."""
        rows = [source.reshape(-1, depth.hidden) for source in sources]
        update = rows.pop() if depth.is_inside_block(read) else None
        state = State(queries.to(sources[0].dtype), tuple(rows), None, update)
        return cls(state, read, False, _Pass(depth, sources[0].shape))

    def _sources(self) -> list[Tensor]:
        """What `_at` needs to go on from here."""
        assert self._state is not None
        return [rows.view(self._pass.shape) for rows in (*self._state.blocks, *_summed(self._state))]

    def read(self, norm: Norm | None = None) -> Tensor:
        """The next sublayer's input, or after the last write the head's. `read(norm)` equals `norm(read())`."""
        fusible = _as_fusible(norm)
        hidden_states = self._read(norm, fusible)
        return hidden_states if norm is None or fusible else norm(hidden_states)

    def write(self, output: Tensor) -> None:
        """Takes the output of the sublayer that read last, without its input added."""
        state, depth = self._state, self._pass.depth
        if state is None:
            raise RuntimeError(
                f"write() after the head's read: all {depth.sublayers} sublayers have written. If the model has "
                "more, raise `sublayers`. A layer with attention and an MLP counts as two."
            )
        if not self._awaits_write:
            raise RuntimeError(f"write() before read() at sublayer {self._next}. Each sublayer reads, then writes.")
        if not isinstance(output, Tensor):
            raise TypeError(f"write() takes the sublayer's output tensor, not a {type(output).__name__}.")
        if output.shape != self._pass.shape:
            raise ValueError(
                f"Sublayer {self._next} wrote shape {list(output.shape)}, but the stream has the embedding's "
                f"{list(self._pass.shape)}. Project the output to that shape."
            )
        state = state._replace(update=output.reshape(-1, depth.hidden).to(state.queries.dtype))
        self._next += 1
        self._awaits_write = False
        is_inside = depth.is_inside_block(self._next)
        self._state = state if is_inside else State(state.queries, (*state.blocks, *_summed(state)))

    def _read(self, key: object, norm: FusibleNorm | None) -> Tensor:
        replay, depth = self._pass.replay, self._pass.depth
        if norm and len(norm.gain) != depth.hidden:
            raise ValueError(f"The norm has width {len(norm.gain)}, but the stream has hidden={depth.hidden}.")
        is_recomputed = False
        if not torch.compiler.is_compiling():
            if kept := replay.rewind(key):
                self._next, self._state = kept
                self._awaits_write = False
            is_recomputed = replay.is_inside_checkpoint()
        state = self._checked_state()
        if is_recomputed and replay.begins_checkpoint(key):
            # The least that can be kept.
            state = State(state.queries, state.blocks, update=next(iter(_summed(state)), None))
            replay.keep(key, self._next, state)

        # Phase 1 serves the rest of the block. A checkpoint would have to keep what it made for later layers.
        reads = min(depth.block_size - self._next % depth.block_size, max(1, depth.sublayers - self._next))
        with _without_autocast(state.queries.device.type):
            hidden_states, state = self._phases(state, min(reads, READS_OF_A_LAYER) if is_recomputed else reads, norm)
        is_last = self._next == depth.sublayers
        self._state = None if is_last else state
        self._awaits_write = not is_last
        if not torch.compiler.is_compiling():
            replay.note(key, is_last)
        return hidden_states.view(self._pass.shape)

    def _phases(self, state: State, reads: int, norm: FusibleNorm | None) -> tuple[Tensor, State]:
        depth = self._pass.depth
        queries, blocks, partial, update, ready = state
        kernels = _kernels(depth.kernels, queries)
        if not ready:
            mixes, lses, passed = kernels.read_blocks(queries[:reads], blocks, depth.eps)
            blocks = tuple(passed)
            ready = tuple((mix, _Uncast(lse)) for mix, lse in zip(mixes, lses, strict=True))
        scale = depth.sources(self._next) if depth.like_sum else 1
        gain, norm_eps = (norm.gain.to(queries.dtype), norm.eps / scale**2) if norm else (None, None)
        mix, lse = ready[0]
        mix, partial = kernels.merge_and_norm(mix, lse.tensor, queries[0], gain, update, partial, depth.eps, norm_eps)
        return mix if norm or scale == 1 else mix * scale, State(queries[1:], blocks, partial, None, ready[1:])

    def _checked_state(self) -> State:
        if self._state is None:
            raise RuntimeError(
                f"read() after the head's read: all {self._pass.depth.sublayers} sublayers have written. Call "
                "start() for each forward pass. If the model has more sublayers, raise `sublayers`. If a "
                "checkpoint is running a compiled layer again, checkpoint its sublayers and leave the reads outside."
            )
        if self._awaits_write:
            raise RuntimeError(f"read() twice at sublayer {self._next}. Each sublayer reads once, then writes.")
        if self._pass.has_gradients and not torch.is_grad_enabled():
            raise RuntimeError(
                "The stream was started with gradients, but is read without, which would lose them. Start it under "
                "no_grad too, or give activation checkpointing use_reentrant=False."
            )
        return self._state


class _Pass:
    """What the copies of one stream share."""

    def __init__(self, depth: Depth, shape: torch.Size) -> None:
        self.depth = depth
        self.shape = shape
        self.has_gradients = torch.is_grad_enabled()
        self.replay: CheckpointStarts[State] = CheckpointStarts()


# FSDP and DDP look for tensors in what a wrapped layer takes and returns.
pytree.register_pytree_node(
    Stream,
    lambda stream: ([stream._state], (stream._next, stream._awaits_write, stream._pass)),
    lambda children, context: Stream(*children, *context),
)


def is_plain(module: nn.Module) -> bool:
    """Whether calling it does nothing but run its class's `forward`."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def _as_fusible(norm: Norm | None) -> FusibleNorm | None:
    if type(norm) is not nn.RMSNorm or norm.weight is None or norm.weight.ndim != 1 or not is_plain(norm):
        return None
    default = torch.finfo(torch.promote_types(norm.weight.dtype, torch.float32)).eps
    return FusibleNorm(norm.weight, default if norm.eps is None else norm.eps)


def _summed(state: State) -> tuple[Tensor, ...]:
    """The current block's sum, if it has begun."""
    if state.update is None:
        return () if state.partial is None else (state.partial,)
    return (state.update if state.partial is None else state.partial + state.update,)


def _kernels(choice: Kernels, tensor: Tensor) -> ModuleType:
    if choice == "torch" or (choice == "auto" and not tensor.is_cuda):
        return plain
    from attnres_train.kernels import fused

    return fused


def _without_autocast(device_type: str) -> torch.autocast | nullcontext[None]:
    """The logits over depth need float32."""
    return nullcontext() if device_type == "meta" else torch.autocast(device_type, enabled=False)
