"""What a pass does, in order: its arithmetic, its exchanges and its weight gradients, from the configuration alone.

Programs take the sizes of the exchanges from here, and `attnres plan` plays all of it. A test compares it with the
collectives of real ranks. Sizes are for one rank and microbatch, with even routing.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from attnres_parallel.layout import expert_legs, splits_product
from attnres_train.model.config import ModelConfig, MoEConfig, Recompute

# `nodes` is the first leg of a token's way to its experts, where those span nodes.
Link = Literal["tensor", "context", "expert", "nodes"]
_LEGS: tuple[Link, Link] = ("nodes", "expert")


class Weight(NamedTuple):
    part: int  # 0 is the embedding, and the sublayers and the head follow
    name: str
    kind: Literal["replicated", "split", "routed", "tables", "small"]  # as in `Cost`
    elements: float  # on this rank


class Work(NamedTuple):
    flops: float
    weight: Weight | None = None  # of a product
    rows: float = 0  # that each of its matrices takes


class WeightGradient(NamedTuple):
    work: Work
    can_wait: bool = True  # in the backlog


class Start(NamedTuple):
    link: Link
    elements: float  # that leave this rank
    is_sum: bool = False


class Finish(NamedTuple):
    """Waits for all that has started on the link."""

    link: Link
    cover: float  # its size, if the backlog covers it; else 0


Step = Work | WeightGradient | Start | Finish


class Passes(NamedTuple):
    forward: tuple[Step, ...] = ()
    backward: tuple[Step, ...] = ()

    @property
    def weights(self) -> list[Weight]:
        """In the order of use."""
        return list(dict.fromkeys(step.weight for step in self.forward if isinstance(step, Work) and step.weight))


class Shape(NamedTuple):
    """All that an outline depends on."""

    model: ModelConfig
    tokens: int  # of one microbatch on one rank
    positions: int
    tp: int
    cp: int
    ep: int
    node_ranks: int
    recompute: Recompute
    chunks_loss: bool


def stage_outline(shape: Shape, parts: range) -> Passes:
    """Of these parts, as `Weight` numbers them."""
    by_part = _parts(shape)
    backward: list[Step] = []
    for part in reversed(parts):
        ends_layer = part % 2 == 0 or part == parts[-1]
        if shape.recompute == "full" and ends_layer and 0 < part <= shape.model.sublayers:
            layer = [each for each in (part - 1, part) if each in parts and (each + 1) // 2 == (part + 1) // 2]
            backward += _repeated([step for each in layer for step in by_part[each].forward])
        backward += by_part[part].backward
    return Passes(tuple(step for part in parts for step in by_part[part].forward), tuple(backward))


def copies_of_a_token(moe: MoEConfig, places: int) -> float:
    """How many of the places that share the experts have one of a token's, on average."""
    return places * (1 - math.comb(moe.experts - moe.experts // places, moe.top_k) / math.comb(moe.experts, moe.top_k))


def _repeated(forward: Sequence[Step]) -> Sequence[Step]:
    """Recomputation stops once it has the last tensor that the backward pass needs: the last product's input."""
    last = next(step for step in reversed(forward) if isinstance(step, Work)).weight
    parts = [place for place, step in enumerate(forward) if isinstance(step, Work) and step.weight == last]
    return forward[: parts[0]]


@lru_cache(maxsize=8)
def _parts(shape: Shape) -> list[Passes]:
    model = shape.model
    kinds = ["embedding", *map(model.kind, range(model.sublayers)), "head"]
    return [_chain(*getattr(_Part(shape, part), kind)()) for part, kind in enumerate(kinds)]


def _chain(*operations: Passes) -> Passes:
    return Passes(
        tuple(step for each in operations for step in each.forward),
        tuple(step for each in reversed(operations) for step in each.backward),
    )


class _Part:
    """Each public method follows the forward pass of the module of its name."""

    def __init__(self, shape: Shape, part: int) -> None:
        self._shape, self._model, self._part = shape, shape.model, part
        self._channels = shape.model.heads * shape.model.head_dim
        self._lanes = shape.model.lanes(shape.tp, shape.cp)

    def embedding(self) -> Iterator[Passes]:
        model = self._model
        table = Weight(self._part, "table", "tables", model.vocab_size * model.hidden / self._shape.tp)
        yield Passes((Work(0, table),), (WeightGradient(Work(0, table), can_wait=False),))
        yield Passes(*reversed(self._blocking(model.hidden)))

    def head(self) -> Iterator[Passes]:
        model = self._model
        if not self._shape.chunks_loss:
            yield self._column("head", model.hidden, model.vocab_size, "tables")
            return
        work = self._work("head", "tables", model.hidden * model.vocab_size)
        gather, scatter = self._blocking(model.hidden)
        yield Passes((*gather, work, work, WeightGradient(work, can_wait=False), *scatter))

    def gqa(self) -> Iterator[Passes]:
        model = self._model
        yield self._column("qkv", model.hidden, self._channels + 2 * model.key_heads * model.head_dim)
        yield from self._softmax(model.head_dim, model.key_heads)

    def mla(self) -> Iterator[Passes]:
        model, mla = self._model, self._model.mla
        yield self._column("q", model.hidden, model.heads * (model.head_dim + mla.shared_key_dim))
        yield self._plain("down", model.hidden * (mla.kv_rank + mla.shared_key_dim))
        yield self._column("up", mla.kv_rank, 2 * self._channels)
        yield self._blocking(mla.shared_key_dim)
        yield from self._softmax(model.head_dim + mla.shared_key_dim, model.heads)

    def kda(self) -> Iterator[Passes]:
        model, width, channels = self._model, self._model.head_dim, self._channels
        yield self._column("qkv", model.hidden, 3 * channels)
        yield self._plain("down", model.hidden * 2 * width)
        yield self._column("decay_up", width, channels)
        yield self._plain("beta", model.hidden * model.heads)
        yield self._blocking(model.heads)
        yield self._context(channels + self._lanes * (3 * channels + model.heads))
        # With chunks of 64. Every lane repeats the scores within a chunk.
        yield self._mixing(model.heads * (6 * width**2 + (1 + 2 * self._lanes) * 64 * width + self._lanes * 64**2))
        yield self._context(channels)
        yield self._column("gate_up", width, channels)
        yield self._row("out", channels)

    def dense(self) -> Iterator[Passes]:
        model = self._model
        yield self._feed_forward(
            self._column("gate_up", model.hidden, 2 * model.mlp_hidden), self._row("down", model.mlp_hidden)
        )

    def moe(self) -> Iterator[Passes]:
        shape, hidden, moe = self._shape, self._model.hidden, self._model.moe
        expert, rows = hidden * moe.expert_hidden, shape.tokens * moe.top_k * shape.ep / moe.experts
        yield self._plain("router", hidden * moe.experts, "small")
        shared = Passes()
        if size := moe.shared_experts * expert:
            shared = self._feed_forward(self._plain("shared gate_up", 2 * size), self._plain("shared down", size))
        legs, reached = [], 1
        for link, ranks in zip(_LEGS, expert_legs(shape.ep, shape.node_ranks), strict=True):
            reached *= ranks
            legs += [(link, copies_of_a_token(moe, reached) * (1 - 1 / ranks) * shape.tokens * hidden)] * (ranks > 1)
        for link, elements in legs:
            yield Passes((Start(link, 0), Finish(link, 0)))  # the sizes
            yield _exchange(link, elements, shared)
            shared = Passes()
        yield shared
        products = []
        for name, size in {"gate_up": 2 * expert, "down": expert}.items():
            weight = Weight(self._part, name, "routed", size * moe.experts / shape.ep)
            work = Work(2 * size * moe.top_k * shape.tokens, weight, rows)
            products.append(Passes((work,), (work, WeightGradient(work))))
        yield self._feed_forward(*products)
        yield from (_exchange(link, elements) for link, elements in reversed(legs))

    def _softmax(self, key_width: int, key_heads: int) -> Iterator[Passes]:
        shape, model, lanes = self._shape, self._model, self._lanes
        keys = shape.tp * math.lcm(key_heads // shape.tp, shape.cp // lanes) * lanes * (key_width + model.head_dim)
        queries = model.heads * key_width
        yield from map(self._context, [queries + keys] if lanes == 1 else [keys, queries])
        yield self._mixing((queries + self._channels) * shape.positions)
        yield self._context(self._channels)
        yield self._row("out", self._channels)

    def _feed_forward(self, first: Passes, second: Passes) -> Passes:
        both = _chain(first, second)
        return both._replace(backward=first.forward * (self._shape.recompute == "selective") + both.backward)

    def _mixing(self, flops: float) -> Passes:
        return Passes((Work(flops * self._shape.tokens),), (Work(2 * flops * self._shape.tokens),))

    def _work(self, name: str, kind: Literal["replicated", "split", "tables", "small"], elements: int) -> Work:
        ranks, tokens = self._shape.tp if kind in ("split", "tables") else 1, self._shape.tokens
        return Work(2 * elements * tokens, Weight(self._part, name, kind, elements / ranks), tokens * ranks)

    def _plain(self, name: str, elements: int, kind: Literal["replicated", "small"] = "replicated") -> Passes:
        work = self._work(name, kind, elements)
        return Passes((work,), (work, WeightGradient(work)))

    def _column(self, name: str, inputs: int, outputs: int, kind: Literal["split", "tables"] = "split") -> Passes:
        work = self._work(name, kind, inputs * outputs)
        if self._shape.tp == 1:
            return Passes((work,), (work, WeightGradient(work)))
        start, own, others, finish = self._around(work, inputs, outputs)
        return Passes(
            (start, *own, finish, others),
            (start, others, start._replace(is_sum=True), *own, WeightGradient(work), finish),
        )

    def _row(self, name: str, inputs: int) -> Passes:
        work = self._work(name, "split", inputs * self._model.hidden)
        if self._shape.tp == 1:
            return Passes((work,), (work, WeightGradient(work)))
        start, own, others, finish = self._around(work, self._model.hidden, inputs)
        scatter = start._replace(is_sum=True)
        return Passes((others, scatter, *own, finish), (start, *own, finish, others, WeightGradient(work)))

    def _around(self, work: Work, exchanged: int, other: int) -> tuple[Start, list[Work], Work, Finish]:
        """A product's exchange, with its work on this rank's rows and on the others'."""
        tp = self._shape.tp
        start = Start("tensor", (tp - 1) * self._shape.tokens * exchanged)
        own = [work._replace(flops=work.flops / tp, rows=work.rows / tp)] * splits_product(exchanged, other // tp)
        share = 1 - len(own) / tp
        others = work._replace(flops=work.flops * share, rows=work.rows * share)
        return start, own, others, Finish("tensor", start.elements)

    def _blocking(self, width: int) -> Passes:
        """A gather that overlaps nothing."""
        elements = (self._shape.tp - 1) * self._shape.tokens * width
        return Passes(
            *((Start("tensor", elements, is_sum), Finish("tensor", 0)) for is_sum in (False, True) if elements)
        )

    def _context(self, width: int) -> Passes:
        """`width` counts all tensor-parallel ranks' heads."""
        cp = self._shape.cp
        return _exchange("context", width * self._shape.tokens * (1 - 1 / cp)) if cp > 1 else Passes()


def _exchange(link: Link, elements: float, beside: Passes = Passes()) -> Passes:  # noqa: B008
    return Passes(*((Start(link, elements), *steps, Finish(link, elements)) for steps in beside))
