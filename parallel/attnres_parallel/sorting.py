"""Copies rows into another order, and sums the copies again, without atomics and without waiting for the device.

Shapes: T rows, K choices a row, P (row, choice) pairs, H hidden.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from attnres_parallel.fusion import fusable


class Sorting(NamedTuple):
    """A stable sort of the pairs. Either every row has `choices` of them, or `starts` says where its own begin."""

    order: Tensor  # the pair at each sorted place
    tokens: Tensor  # and its token
    inverse: Tensor  # the sorted place of each pair
    choices: int
    starts: Tensor | None = None

    @classmethod
    def by(cls, keys: Tensor) -> "Sorting":
        order = keys.flatten().short().argsort(stable=True)  # a GPU's sort takes a pass for each byte
        return cls(order, *_divided_and_inverse(order, keys.shape[1]), keys.shape[1])

    @classmethod
    def of_pairs(cls, keys: Tensor, rows: Tensor, count: int) -> "Sorting":
        """`keys` and the ascending `rows` are [P], for `count` rows."""
        order = keys.short().argsort(stable=True)
        return cls(order, rows[order], _inverse(order), 0, _starts(rows, count))

    @classmethod
    def of_copies(cls, rows: Tensor, count: int) -> "Sorting":
        """`rows` [P] are those at the sorted places."""
        ascending, inverse = rows.sort(stable=True)
        return cls(_inverse(inverse), rows, inverse, 0, _starts(ascending, count))

    def spread(self, rows: Tensor) -> Tensor:
        """[T, H] -> [P, H]: a copy of each row for each of its choices, in sorted order."""
        spread: Tensor = _Spread.apply(rows, self)
        return spread

    def collect(self, rows: Tensor, addend: Tensor | None = None) -> Tensor:
        """[P, H] -> [T, H]: the sum over each token's choices, and of `addend` [T, H]."""
        collected: Tensor = _Collect.apply(rows, addend, self)
        return collected

    def sort(self, values: Tensor) -> Tensor:
        """A value for each pair -> [P, 1]."""
        return self._replace(tokens=self.order, choices=1, starts=None).spread(values.reshape(-1, 1))


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sorting: Sorting) -> Tensor:
        ctx.sorting = sorting
        return rows.index_select(0, sorting.tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.sorting.collect(gradient), None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, addend: Tensor | None, sorting: Sorting) -> Tensor:
        ctx.sorting = sorting
        if sorting.starts is not None:
            sums = (
                embedding_bag(sorting.inverse, rows.detach(), sorting.starts, mode="sum") if len(rows) else rows.clone()
            )
            return sums if addend is None else sums.add_(addend)
        if sorting.choices == 1 and addend is None:
            return rows.index_select(0, sorting.inverse)
        return _sum_rows(rows, sorting.inverse.view(-1, sorting.choices), addend)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return ctx.sorting.spread(gradient), gradient if ctx.needs_input_grad[1] else None, None


def _starts(ascending: Tensor, count: int) -> Tensor:
    return torch.searchsorted(ascending, torch.arange(count, device=ascending.device))


@fusable()
def _divided_and_inverse(order: Tensor, choices: int) -> tuple[Tensor, Tensor]:
    return order // choices, _inverse(order)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


@fusable()
def _sum_rows(rows: Tensor, places: Tensor, addend: Tensor | None) -> Tensor:
    """[T x K, H] and [T, K] -> [T, H]. Term by term: as a reduction it would compile to tiles of a few bytes."""
    first, *others = (rows.index_select(0, column) for column in places.unbind(1))
    total = sum(others, first.float())
    return (total if addend is None else total + addend).to(rows.dtype)
