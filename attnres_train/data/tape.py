"""An epoch of a source, as a tape of tokens from which samples of any length are cut.

The source is cut into blocks, which each epoch lays end to end in a new order. A block is as long as a sample or, if
later stages have other lengths, a multiple of them all. What is left at the end of each file follows the blocks, in
multiples of `grain`. A place on the tape is a count of tokens, so a change of length can repeat none. In a file with a
loss mask a block is a pack of whole documents, and a place within it counts documents.

Checkpoints hold only places, so all this is part of their format.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import accumulate

from attnres_parallel.runtime.errors import require
from attnres_train.data.order import position_of, sample_at
from attnres_train.data.position import Order
from attnres_train.data.samples import Packed, Piece, Samples

_MOST_SAMPLES = 16  # of the longest length, in a block


def block_and_grain(lengths: Collection[int]) -> tuple[int, int]:
    """If the lengths have no small common multiple, a few of the shorter samples span two blocks."""
    return min(math.lcm(*lengths), _MOST_SAMPLES * max(lengths)), math.gcd(*lengths)


class Tape:
    """Leads from a place in an epoch to the source's tokens, and back."""

    def __init__(self, blocks: Samples, grain: int) -> None:
        self.blocks = blocks
        self.block = blocks.length
        self.is_plain = not any(isinstance(part, Packed) for part in blocks.parts)
        rests = [part.rest() for part in blocks.parts]
        self._tails = [rest[: len(rest) // grain * grain] for rest in rests]
        self._tail_places = list(accumulate(map(len, self._tails), initial=len(blocks) * self.block))
        self.size = self._tail_places[-1]

    def pieces_from(self, order: Order, seed: str) -> Iterator[tuple[Piece, int]]:
        """Each run of tokens, or each document, from that place on, with its own place."""
        offset = order.offset
        while offset < self._tail_places[0]:
            position, within = divmod(offset, self.block)
            index = sample_at(order.epoch * len(self.blocks) + position, len(self.blocks), seed)
            pieces = self.blocks.pieces(index)
            if self.blocks.is_document(pieces[0]):
                yield from ((piece, offset + number) for number, piece in enumerate(pieces[within:]))
            else:
                yield pieces[0]._replace(start=pieces[0].start + within), offset
            offset = (position + 1) * self.block
        while offset < self.size:
            part = bisect_right(self._tail_places, offset) - 1
            rest = self._tails[part][offset - self._tail_places[part] :]
            yield Piece(part, rest.start, rest.stop), offset
            offset += len(rest)

    def pieces_before(self, stop: int, order: Order, seed: str) -> list[Piece]:
        pieces = []
        for piece, place in self.pieces_from(order, seed):
            if place >= stop:
                break
            is_whole = self.blocks.is_document(piece) or place + piece.size <= stop
            pieces.append(piece if is_whole else piece._replace(stop=piece.start + stop - place))
            if not self.blocks.is_document(piece) and place + piece.size >= stop:
                break
        return pieces

    def has_given(self, piece: Piece, order: Order, seed: str) -> tuple[bool, int]:
        """Whether the piece's first token lies before that place, and the token up to which the same holds."""
        tail = self._tails[piece.part]
        if found := self.blocks.find(piece):
            index, within, stop = found
            place = position_of(index, len(self.blocks), order.epoch, seed) * self.block + within
        elif piece.start in tail:
            place, stop = self._tail_places[piece.part] + piece.start - tail.start, tail.stop
        else:
            return False, piece.stop
        if place < order.offset and not self.blocks.is_document(piece):
            stop = min(stop, piece.start + order.offset - place)
        return place < order.offset, min(stop, piece.stop)


class Cursor:
    """Draws one source's samples of one length. `orders` is its state."""

    def __init__(
        self, tape_of: Callable[[int, int], Tape], seed: str, length: int, plan: tuple[int, int], orders: list[Order]
    ) -> None:
        """`plan` is the block and grain of the epochs that are still to begin."""
        self._tape_of = tape_of
        self._seed = seed
        self._length = length
        self._plan = plan
        self.orders = [self._within_its_epoch(order) for order in orders] or [Order(*plan, 0, 0)]
        self._choose_order()

    @property
    def joins_pieces(self) -> bool:
        """Whether samples consist of separate runs of text until the epoch ends, for a length that was not planned."""
        tape = self._tape(self.orders[-1])
        fits = tape.block % self._length == 0 or tape.block >= _MOST_SAMPLES * self._length
        has_more = self.orders[-1].offset + self._length <= tape.size
        return tape.is_plain and has_more and (len(self.orders) > 1 or not fits)

    def draw(self) -> Callable[[], list[Piece]]:
        """Moves on by one sample. The result finds its tokens, which only the rank that reads it needs."""
        if sample := self._draw_within_epoch():
            return sample
        self.orders = [Order(*self._plan, max(order.epoch for order in self.orders) + 1, 0)]
        sample = self._draw_within_epoch()
        require(sample, f"A source has no sample of train.seq_len={self._length}. Lower that, or add text.")
        assert sample
        return sample

    def _tape(self, order: Order) -> Tape:
        return self._tape_of(order.block, order.grain)

    def _within_its_epoch(self, order: Order) -> Order:
        """Format version 1 counted on through the epochs."""
        size = self._tape(order).size
        if order.offset <= size:
            return order
        return order._replace(epoch=order.epoch + order.offset // size, offset=order.offset % size)

    def _choose_order(self) -> None:
        """Samples that are longer than the blocks get new blocks, unless too little is left of those to be worth it."""
        chosen = max(self.orders, key=lambda order: order.offset / self._tape(order).size)
        if 2 * chosen.offset <= self._tape(chosen).size:
            chosen = self.orders[-1]
            if self._length > chosen.block and self._tape(chosen).is_plain:
                known = (order for order in self.orders if order[:2] == self._plan)
                chosen = next(known, Order(*self._plan, chosen.epoch, 0))
        self.orders = [*(order for order in self.orders if order != chosen and order.offset), chosen]

    def _draw_within_epoch(self) -> Callable[[], list[Piece]] | None:
        order, length = self.orders[-1], self._length
        tape = self._tape(order)
        is_one_block = length == tape.block and order.offset % length == 0
        if len(self.orders) > 1 or not (tape.is_plain or is_one_block):
            pieces = self._gather()
            return (lambda: pieces) if pieces else None
        start = order.offset + (-order.offset % length if tape.block % length == 0 else 0)  # so as to span no blocks
        if start + length > tape.size:
            return None
        self.orders[-1] = Order(order.block, order.grain, order.epoch, start + length)
        return partial(
            tape.pieces_before, start + length, Order(order.block, order.grain, order.epoch, start), self._seed
        )

    def _gather(self) -> list[Piece]:
        """Fills a sample piece by piece: with whole documents, or with runs of text. Empty at the epoch's end."""
        order = self.orders[-1]
        tape = self._tape(order)
        blocks = tape.blocks
        pieces: list[Piece] = []
        room = self._length
        for piece, place in self._unseen():
            is_document = blocks.is_document(piece)
            is_misfit = is_document and piece.size > room + 1  # a sample has one more token than it has positions
            if pieces and (is_misfit or is_document != blocks.is_document(pieces[0])):
                self.orders[-1] = order._replace(offset=place)
                return pieces
            if is_misfit and not blocks.scores_within(piece, room):
                continue
            pieces.append(piece if is_document else piece._replace(stop=min(piece.stop, piece.start + room)))
            room -= pieces[-1].size
            if room <= 0 and not is_document:
                self.orders[-1] = order._replace(offset=place + pieces[-1].size)
                return pieces
        self.orders[-1] = order._replace(offset=tape.size)
        return pieces if pieces and blocks.is_document(pieces[0]) else []

    def _unseen(self) -> Iterator[tuple[Piece, int]]:
        *earlier, order = self.orders
        for whole, place in self._tape(order).pieces_from(order, self._seed):
            rest = whole
            while rest.size:
                answers = [self._tape(order).has_given(rest, order, self._seed) for order in earlier]
                stop = min((stop for _, stop in answers), default=rest.stop)
                if not any(is_given for is_given, _ in answers):
                    yield rest._replace(stop=stop), place + rest.start - whole.start
                rest = rest._replace(start=stop)
