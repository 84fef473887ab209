"""Copies rows into another order, and sums the copies again, without atomics and without waiting for the device.

Shapes: T rows, K choices a row, P (row, choice) pairs, H hidden.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from attnres_parallel.runtime.fusion import fusable


class Permutation(NamedTuple):
    """A stable sort of the pairs. Either every row has `choices` of them, or `starts` says where its own begin."""

    order: Tensor  # the pair at each sorted place
    tokens: Tensor  # and its token
    inverse: Tensor  # the sorted place of each pair
    choices: int
    starts: Tensor | None = None

    @classmethod
    def by(cls, keys: Tensor) -> "Permutation":
        order = keys.flatten().short().argsort(stable=True)  # a GPU's sort takes a pass for each byte
        return cls(order, *_divided_and_inverse(order, keys.shape[1]), keys.shape[1])

    @classmethod
    def of_pairs(cls, keys: Tensor, tokens: Tensor, count: int) -> "Permutation":
        """`keys` and the ascending `tokens` are [P], for `count` rows."""
        order = keys.short().argsort(stable=True)
        return cls(order, tokens[order], _inverse(order), 0, _starts(tokens, count))

    @classmethod
    def of_copies(cls, tokens: Tensor, count: int) -> "Permutation":
        """`tokens` [P] are those at the sorted places."""
        ascending, inverse = tokens.sort(stable=True)
        return cls(_inverse(inverse), tokens, inverse, 0, _starts(ascending, count))

    def permute(self, hidden_states: Tensor) -> Tensor:
        """[T, H] -> [P, H]: a copy of each row for each of its choices, in sorted order."""
        return _Permute.apply(hidden_states, self)

    def unpermute(self, hidden_states: Tensor, addend: Tensor | None = None) -> Tensor:
        """[P, H] -> [T, H]: the sum over each token's choices, and of `addend` [T, H]."""
        return _Unpermute.apply(hidden_states, addend, self)

    def sort(self, values: Tensor) -> Tensor:
        """A value for each pair -> [P, 1]."""
        return self._replace(tokens=self.order, choices=1, starts=None).permute(values.reshape(-1, 1))


class _Permute(torch.autograd.Function):
    """Copies tokens into sorted order."""

    @staticmethod
    def forward(ctx: Any, hidden_states: Tensor, permutation: Permutation) -> Tensor:
        ctx.permutation = permutation
        return hidden_states.index_select(0, permutation.tokens)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.permutation.unpermute(gradient), None


class _Unpermute(torch.autograd.Function):
    """Sums each token's copies."""

    @staticmethod
    def forward(ctx: Any, hidden_states: Tensor, addend: Tensor | None, permutation: Permutation) -> Tensor:
        ctx.permutation = permutation
        if permutation.starts is not None:
            sums = (
                embedding_bag(permutation.inverse, hidden_states.detach(), permutation.starts, mode="sum")
                if len(hidden_states)
                else hidden_states.clone()
            )
            return sums if addend is None else sums.add_(addend)
        if permutation.choices == 1 and addend is None:
            return hidden_states.index_select(0, permutation.inverse)
        return _sum_rows(hidden_states, permutation.inverse.view(-1, permutation.choices), addend)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return ctx.permutation.permute(gradient), gradient if ctx.needs_input_grad[1] else None, None


def _starts(ascending: Tensor, count: int) -> Tensor:
    return torch.searchsorted(ascending, torch.arange(count, device=ascending.device))


@fusable()
def _divided_and_inverse(order: Tensor, choices: int) -> tuple[Tensor, Tensor]:
    return order // choices, _inverse(order)


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


@fusable()
def _sum_rows(hidden_states: Tensor, places: Tensor, addend: Tensor | None) -> Tensor:
    """[T x K, H] and [T, K] -> [T, H]. Term by term: as a reduction it would compile to tiles of a few bytes."""
    first, *others = (hidden_states.index_select(0, column) for column in places.unbind(1))
    total = sum(others, first.float())
    return (total if addend is None else total + addend).to(hidden_states.dtype)
