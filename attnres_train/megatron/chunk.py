"""AttnRes within one model chunk. It works through hooks, so the layers stay megatron-core's own.

The stream goes from layer to layer in the `context` that is meant for cross-attention. Each bias-dropout-add becomes
a write. The block returns only hidden states, so its last layer puts there all that the chunk has made.
Shapes: S positions, B sequences, H hidden. A source is [S, B, H], and several are joined along S.
"""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

from attnres_parallel.pipeline.plan import Plan, Stage
from attnres_train.dropin.stream import READS_OF_A_LAYER, Depth, Stream

# For each microbatch under way, the blocks that a chunk has left for the rank's next one, by number.
BlockCache = deque[dict[int, Tensor]]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Route(NamedTuple):
    """Where a chunk's blocks come from and go to, during one run of the schedule."""

    stage: Stage
    sent: tuple[int, ...]
    earlier: BlockCache
    later: BlockCache


class ModelChunk(nn.Module):
    """A chunk's queries and key gains. Each is a vector, named by its read's number in the whole model.

    So the optimizers treat them as they do a norm's gain, and a checkpoint loads under any layout.
    """

    def __init__(self, model: Any, depth: Depth) -> None:
        super().__init__()
        decoder = model.decoder
        config = decoder.config
        self.depth = depth
        self.plan: Plan | None = None  # once the ranks have agreed on it
        self.route: Route | None = None
        self._recomputes = config.recompute_granularity == "full"
        self._is_whole = decoder.pre_process and decoder.post_process
        self._stream: Stream | None = None  # while a layer runs
        self._context: Any = None  # that it was given
        self._given: list[Tensor] = []  # the blocks that the running microbatch came with

        firsts = [READS_OF_A_LAYER * (layer.layer_number - 1) for layer in decoder.layers]
        self.reads = range(firsts[0], firsts[-1] + READS_OF_A_LAYER) if firsts else range(0)
        device = next(decoder.parameters(), torch.empty(0)).device
        for read in [*self.reads, *[depth.sublayers] * decoder.post_process]:
            for name, value in {"query": 0.0, "key_gain": 1.0}.items():
                vector = nn.Parameter(torch.full((depth.hidden,), value, dtype=config.params_dtype, device=device))
                vector.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
                self.register_parameter(f"{name}_{read}", vector)

        model.register_forward_pre_hook(self._receive)
        decoder.register_forward_pre_hook(self._enter, with_kwargs=True)
        for layer, read in zip(decoder.layers, firsts, strict=True):
            layer.register_forward_pre_hook(partial(self._before_layer, read), with_kwargs=True)
            layer.register_forward_hook(partial(self._after_layer, read + READS_OF_A_LAYER), with_kwargs=True)
            layer.self_attn_bda = partial(self._bias_dropout_write, True)
            layer.mlp_bda = partial(self._bias_dropout_write, False)
            layer.bias_dropout_add_exec_handler = nullcontext  # its own turns gradients on inside a checkpoint
        if decoder.post_process:
            decoder.final_layernorm.register_forward_pre_hook(self._read_for_head)
        else:
            decoder.register_forward_hook(self._leave)

    def forward(self, reads: range) -> Tensor:
        """Their queries times their key gains. Calling the module is what makes DDP wait for its new weights."""
        queries, key_gains = (
            torch.stack([getattr(self, f"{name}_{read}") for read in reads]) for name in ("query", "key_gain")
        )
        return queries * key_gains

    @property
    def _by_layer(self) -> bool:
        """megatron-core's checkpoints pass on only two tensors: here the newest source, and the others joined."""
        return self._recomputes and self.training

    def _receive(self, model: Any, _: Any) -> None:
        """Ahead of the whole model, whose rotary embedding takes its length from the decoder's input."""
        if self.route is None and not self._is_whole:
            raise RuntimeError(
                "A pipeline with AttnRes must run under attnres_train.megatron.get_forward_backward_func(), which "
                "knows the size of each message."
            )
        if self.route and not model.pre_process:
            stage = self.route.stage
            received = list(model.decoder.input_tensor.chunk(len(stage.received) + stage.live))
            blocks = dict(zip(stage.received, received, strict=False))
            blocks |= self.route.earlier.popleft() if stage.cached else {}
            self._given = [blocks[number] for number in sorted(blocks)]
            model.decoder.input_tensor = received[-1] if stage.live else self._given[-1]

    def _enter(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if decoder.pre_process:
            embedding = kwargs["hidden_states"]
            self._given = [embedding if isinstance(embedding, Tensor) else embedding.unwrap()]
        sources = self._given + [decoder.input_tensor] * bool(self.route and self.route.stage.live)
        context: Any = None
        if self.reads and self._by_layer:
            context = _joined(sources[:-1])
        elif self.reads:
            context = Stream._at(self.depth, self.reads.start, sources, self(self.reads))
        return args, kwargs | {"hidden_states": sources[-1], "context": context}

    def _before_layer(self, read: int, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        newest = args[0] if args else kwargs["hidden_states"]
        stream = self._context = kwargs["context"]
        if not isinstance(stream, Stream):
            sources = [*([] if stream is None else stream.split(len(newest))), newest]
            stream = Stream._at(self.depth, read, sources, self(range(read, read + READS_OF_A_LAYER)))
        self._stream = stream
        kwargs = kwargs | {"context": None}
        return ((stream.read(), *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": stream.read()})

    def _bias_dropout_write(self, reads_on: bool, training: bool, _: bool) -> Callable[..., Tensor]:
        def write(output_and_bias: tuple[Tensor, Tensor | None], _: Tensor, probability: float) -> Tensor:
            assert self._stream
            output, bias = output_and_bias
            output = dropout(output if bias is None else output + bias, probability, training)
            self._stream.write(output)
            return self._stream.read() if reads_on else output

        return write

    def _after_layer(self, read: int, _: Any, args: Any, kwargs: Any, result: Any) -> tuple[Tensor, Any]:
        stream, context = self._stream, self._context
        assert stream
        self._stream = self._context = None
        if read == self.reads.stop:
            given = self.depth.sources(self.reads.start) - self.depth.is_inside_block(self.reads.start)
            return torch.cat(stream._sources()[given:]), None
        if context is stream:
            return result[0], stream
        *older, newest = stream._sources()
        is_unchanged = context is not None and len(context) == len(older) * len(newest)
        return newest, context if is_unchanged else _joined(older)

    def _all_sources(self, made: Tensor, read: int) -> list[Tensor]:
        """A chunk without layers returns its newest source, which may be a block that it was given."""
        given = self._given
        self._given = []
        return [*given, *made.split(len(given[0]))][: self.depth.sources(read)]

    def _read_for_head(self, _: Any, args: tuple[Tensor]) -> Tensor:
        read = self.depth.sublayers
        return Stream._at(self.depth, read, self._all_sources(args[0], read), self(range(read, read + 1))).read()

    def _leave(self, _: Any, args: Any, made: Tensor) -> Tensor:
        assert self.route
        stage, sent, _, later = self.route
        sources = self._all_sources(made, stage.sublayers.stop)
        live = sources[-1:] if self.depth.is_inside_block(stage.sublayers.stop) else []
        kept = {number: sources[number].detach().requires_grad_() for number in stage.kept}
        if kept:
            later.append(kept)
        message = [sources[number] for number in sent] + live
        return _Send.apply(list(kept.values()), *message, *(sources[number] for number in kept))


class _Send(torch.autograd.Function):
    """Joins the message. In backward it adds what the rank's later chunks have found for the cached blocks.

    It takes the cache's copies of them, the message's parts, and then those blocks themselves.
    """

    @staticmethod
    def forward(ctx: Any, cached: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.cached = cached
        ctx.parts = len(sources) - len(cached)
        return torch.cat(sources[: ctx.parts])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        later = [block.grad for block in ctx.cached]
        ctx.cached = None
        return None, *gradient.chunk(ctx.parts), *later


def _joined(sources: list[Tensor]) -> Tensor | None:
    return torch.cat(sources) if sources else None
