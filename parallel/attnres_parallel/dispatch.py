"""Takes tokens to their experts and brings the results back, over an expert-parallel group of any size.

No token is dropped, nothing is summed with atomics, and of this file only an exchange waits for the device.
Shapes: T tokens, K choices a token, H hidden, E experts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.collectives import exchange_rows
from attnres_parallel.fusion import fusable


class Sorting(NamedTuple):
    """A stable sort of the T x K (token, choice) pairs."""

    order: Tensor  # the pair at each sorted place
    tokens: Tensor  # and its token
    inverse: Tensor  # the sorted place of each pair
    choices: int

    @classmethod
    def by(cls, keys: Tensor) -> "Sorting":
        order = keys.flatten().short().argsort(stable=True)  # a GPU's sort takes a pass for each byte
        return cls(order, *_tokens_and_inverse(order, keys.shape[1]), keys.shape[1])

    def spread(self, rows: Tensor) -> Tensor:
        """[T, H] -> [T x K, H]: a copy of each row for each of its choices, in sorted order."""
        spread: Tensor = _Spread.apply(rows, self)
        return spread

    def collect(self, rows: Tensor, addend: Tensor | None = None) -> Tensor:
        """[T x K, H] -> [T, H]: the sum over each token's choices, and of `addend` [T, H]."""
        collected: Tensor = _Collect.apply(rows, addend, self)
        return collected

    def sort(self, values: Tensor) -> Tensor:
        """[T, K] -> [T x K, 1]."""
        return self._replace(tokens=self.order, choices=1).spread(values.reshape(-1, 1))


# (rows, a weight for each of their choices, the sorting by expert, where each expert's rows end, an addend) -> rows
LocalExperts = Callable[[Tensor, Tensor, Sorting, Tensor, Tensor | None], Tensor]


def dispatch(
    rows: Tensor,
    choices: Tensor,
    weights: Tensor,
    counts: Tensor,
    experts: LocalExperts,
    group: ProcessGroup,
    addend: Tensor | None = None,
) -> Tensor:
    """`choices` and `weights` are [T, K], and `counts` [E] is how often each expert was chosen.

    `addend`, such as a shared expert's output, joins the sum over each token's experts without a pass of its own.
    """
    by_expert = Sorting.by(choices)
    if group.size() == 1:
        return experts(rows, weights, by_expert, counts.cumsum(0, dtype=torch.int32), addend)

    arriving = exchange_rows(counts, group).view(group.size(), -1)  # [sender, local expert]
    sent, received = torch.stack([counts.view_as(arriving), arriving]).sum(-1).tolist()
    rows = exchange_rows(by_expert.spread(rows), group, sent, received)
    weights = exchange_rows(by_expert.sort(weights), group, sent, received)

    local_experts = torch.arange(arriving.shape[1], device=rows.device).repeat(group.size())
    keys = local_experts.repeat_interleave(arriving.flatten(), output_size=len(rows)).unsqueeze(1)
    results = experts(rows, weights, Sorting.by(keys), arriving.sum(0).cumsum(0, dtype=torch.int32), None)
    return by_expert.collect(exchange_rows(results, group, received, sent), addend)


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
        if sorting.choices == 1 and addend is None:
            return rows.index_select(0, sorting.inverse)
        return _sum_rows(rows, sorting.inverse.view(-1, sorting.choices), addend)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        return ctx.sorting.spread(gradient), gradient if ctx.needs_input_grad[1] else None, None


def _tokens_and_inverse(order: Tensor, choices: int) -> tuple[Tensor, Tensor]:
    # With one choice these are the rows that expert parallelism brought, whose number varies and may be 0 or 1.
    return (order, _inverse(order)) if choices == 1 else _divided_and_inverse(order, choices)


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
