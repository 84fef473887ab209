"""A decoder layer of transformers with AttnRes.

Like the original, it takes a hidden state and returns one: the read that feeds the next attention. So hooks, sharding
and early exits see what they expect. The sources travel beside it, in the keyword argument `attnres`.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from attnres_train.dropin.stream import READS_OF_A_LAYER, Depth, Stream

_LIBRARIES = ("torch.", "deepspeed.", "transformers.")  # whose hooks on a layer leave its values alone


class DepthPass:
    """What the layers of one forward pass hand on. `tensors` has the queries times their gains, then the sources."""

    def __init__(self, read: int = 0, tensors: Iterable[Tensor] = (), is_hooked: bool = False) -> None:
        self.read: int | None = read  # None once the pass has ended
        self.tensors = list(tensors)
        self.is_traced = torch.compiler.is_compiling()  # as a whole, and not layer by layer
        self._is_hooked = is_hooked
        self._has_gradients = torch.is_grad_enabled()
        self._returned: Tensor | None = None
        self._starts: dict[int, list[Tensor]] = {}

    def enter(self, read: int, hidden_states: Tensor) -> list[Tensor]:
        """Returns the tensors ahead of a layer, also to a checkpoint that runs it again."""
        if self.read is None:
            return self._starts[read]
        if read != self.read:
            raise RuntimeError(
                f"Layer {read // READS_OF_A_LAYER} runs in the place of layer {self.read // READS_OF_A_LAYER}, but "
                "each has its own depth queries. Drop, repeat or reorder layers before add_attnres."
            )
        if self._has_gradients and not torch.is_grad_enabled():
            raise RuntimeError("A wrapper runs a layer without gradients. Give its checkpointing use_reentrant=False.")
        tensors = [tensor.to(hidden_states) for tensor in self.tensors]
        if self._returned is not None:  # what a hook has added stays in the stream, as it does in the original
            tensors[-1] = tensors[-1] + (hidden_states - self._returned.to(hidden_states))
        if self._has_gradients and not torch.compiler.is_compiling():
            # Without the graph, which holds the checkpoint, which holds this pass.
            self._starts[read] = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        return tensors

    def leave(self, hidden_states: Tensor, tensors: Iterable[Tensor]) -> Tensor:
        """Takes a layer's results, and returns its output."""
        if self.read is None:
            return hidden_states
        self.read += READS_OF_A_LAYER
        self.tensors = list(tensors)
        self._returned = hidden_states if self._is_hooked else None
        return hidden_states.clone() if self._is_hooked else hidden_states  # a hook may change it in place

    def end(self) -> None:
        self.read = self._returned = None
        self.tensors = []


def has_user_hooks(layer: nn.Module) -> bool:
    hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
    return any(not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES) for hook in hooks)


class DecoderLayer(nn.Module):
    """What a converted layer adds to its family's class. The first one holds the `AttnRes` module, as `depth`."""

    attnres_depth: Depth
    attnres_read: int
    depth: nn.Module
    input_layernorm: Any
    post_attention_layernorm: Any
    self_attn: Any
    mlp: Any

    def forward(self, hidden_states: Tensor, *, attnres: DepthPass | None = None, **arguments: Any) -> Tensor:
        if attnres is None:
            raise RuntimeError("A layer with AttnRes reads earlier layers, so it runs only in its model's forward.")
        after_attention, after_mlp = _TRACED if attnres.is_traced else _UNTRACED
        first = [self.depth(hidden_states), hidden_states] if hasattr(self, "depth") else []
        output = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **arguments)[0]
        mix, stream, queries = after_attention(self, attnres, hidden_states, first, output)
        return after_mlp(attnres, stream, queries, self.mlp(self.post_attention_layernorm(mix)))

    @property
    def _gradient_checkpointing_func(self) -> Callable[..., Tensor]:
        """transformers sets it. A checkpoint follows only the tensors among a function's arguments and results."""
        if "_gradient_checkpointing_func" not in vars(self):
            raise AttributeError("_gradient_checkpointing_func")
        return partial(_checkpointed, vars(self)["_gradient_checkpointing_func"], self.attnres_read)

    @_gradient_checkpointing_func.setter
    def _gradient_checkpointing_func(self, checkpoint: Callable[..., Any]) -> None:
        vars(self)["_gradient_checkpointing_func"] = checkpoint


def _after_attention(
    layer: DecoderLayer, attnres: DepthPass, hidden_states: Tensor, first: list[Tensor], output: Tensor
) -> tuple[Tensor, Stream, Tensor]:
    depth, read = layer.attnres_depth, layer.attnres_read
    queries, *sources = attnres.enter(read, hidden_states) or first
    output = output.to(hidden_states.dtype)
    sources.append(sources.pop() + output if depth.is_inside_block(read) else output)
    stream = Stream._at(depth, read + 1, sources, queries[read + 1 : read + 1 + READS_OF_A_LAYER])
    return stream.read(), stream, queries


def _after_mlp(attnres: DepthPass, stream: Stream, queries: Tensor, output: Tensor) -> Tensor:
    stream.write(output)
    hidden_states = stream.read()
    return attnres.leave(hidden_states, [queries, *stream._sources()] if stream._state else [])


_TRACED = _after_attention, _after_mlp
# The number of sources grows with depth, so with the reads inside, each layer would compile to a graph of its own.
_UNTRACED = tuple(
    torch.compiler.disable(step, reason="AttnRes reads between a layer's graphs. Use fullgraph only on a whole model.")
    for step in _TRACED
)


def _checkpointed(checkpoint: Callable[..., Any], read: int, layer: partial[Tensor], hidden_states: Tensor) -> Tensor:
    keywords = dict(layer.keywords)
    outer = keywords.pop("attnres")

    def run(hidden_states: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        inner = DepthPass(read, tensors)
        output = layer.func(*layer.args, hidden_states, attnres=inner, **keywords)
        return output, *(tensor.view_as(tensor) for tensor in inner.tensors)

    output, *tensors = checkpoint(run, hidden_states, *outer.enter(read, hidden_states))
    return outer.leave(output, tensors)
