"""Takes tokens to their experts and brings the results back. No token is dropped, and nothing is summed with atomics.

Shapes: T tokens, K choices a token, H hidden, E experts, R rows on this rank, P (row, expert) pairs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.collectives import exchange_rows
from attnres_parallel.exchanges import Exchanges
from attnres_parallel.groups import Groups
from attnres_parallel.sorting import Sorting

# (rows, a weight for each of their choices, the sorting by expert, where each expert's rows end, an addend) -> rows
LocalExperts = Callable[[Tensor, Tensor, Sorting, Tensor, Tensor | None], Tensor]
SharedExpert = Callable[[], Tensor | None]


class Dispatcher(Protocol):
    """Another way of moving tokens, such as DeepEP, is one more of these and a line in `make_dispatcher`."""

    def __call__(
        self,
        rows: Tensor,
        choices: Tensor,
        weights: Tensor,
        counts: Tensor,
        experts: LocalExperts,
        shared: SharedExpert,
    ) -> Tensor:
        """Each row's weighted sum over its experts, plus what `shared` gives. That may run while the rows travel.

        `choices` and `weights` are [T, K], and `counts` [E] is how often each expert was chosen.
        """


def make_dispatcher(groups: Groups, exchanges: Exchanges) -> Dispatcher:
    return AllToAll(groups.expert_legs, exchanges) if groups.expert.size() > 1 else on_this_rank


def on_this_rank(
    rows: Tensor, choices: Tensor, weights: Tensor, counts: Tensor, experts: LocalExperts, shared: SharedExpert
) -> Tensor:
    return experts(rows, weights, Sorting.by(choices), counts.cumsum(0, dtype=torch.int32), shared())


class _Pairs(NamedTuple):
    """Each is [P], in the order of the rows."""

    rows: Tensor
    experts: Tensor  # numbered among those that the rest of the way can reach
    weights: Tensor


class AllToAll:
    """On each leg of its way a row goes to a rank once, however many of its experts lie there. It comes back summed.

    A leg waits for the device once, to learn its sizes.
    """

    def __init__(self, legs: Sequence[ProcessGroup], exchanges: Exchanges) -> None:
        self._legs, self._exchanges = legs, exchanges

    def __call__(
        self,
        rows: Tensor,
        choices: Tensor,
        weights: Tensor,
        counts: Tensor,
        experts: LocalExperts,
        shared: SharedExpert,
    ) -> Tensor:
        numbers = torch.arange(choices.numel(), device=rows.device) // choices.shape[1]
        pairs = _Pairs(numbers, choices.flatten().long(), weights.flatten())
        return self._travel(self._legs, rows, pairs, len(counts), experts, shared)

    def _travel(
        self,
        legs: Sequence[ProcessGroup],
        rows: Tensor,
        pairs: _Pairs,
        reachable: int,
        experts: LocalExperts,
        shared: SharedExpert,
    ) -> Tensor:
        if not legs:
            by_expert = Sorting.of_pairs(pairs.experts, pairs.rows, len(rows))
            ends = _sum_by(pairs.experts, torch.ones_like(pairs.experts), reachable).cumsum(0, dtype=torch.int32)
            return experts(rows, pairs.weights.unsqueeze(1), by_expert, ends, None)

        group, reachable = legs[0], reachable // legs[0].size()
        order = (pairs.experts // reachable).short().argsort(stable=True)
        sources, wanted, weights = (values.index_select(0, order) for values in pairs)
        ranks = wanted // reachable
        is_new = (ranks * len(rows) + sources).diff(prepend=ranks.new_full((1,), -1)).sign()  # a copy of a row begins

        sizes = _sum_by(ranks, torch.stack([is_new, torch.ones_like(is_new)], dim=1), group.size())
        sent_rows, sent_pairs, got_rows, got_pairs = torch.cat([sizes, exchange_rows(sizes, group)], dim=1).T.tolist()
        copied = sources.new_empty(sum(sent_rows)).scatter_(0, is_new.cumsum(0) - 1, sources)
        copies = Sorting.of_copies(copied, len(rows))
        routes = torch.stack([is_new.float(), (wanted % reachable).float(), weights.float()], dim=1)  # one message
        (arrived, routes), addend = self._exchanges.all_to_all_beside(
            [copies.spread(rows), routes], group, [(sent_rows, got_rows), (sent_pairs, got_pairs)], shared
        )

        is_new, wanted = routes.detach()[:, :2].long().unbind(1)
        onward = _Pairs(is_new.cumsum(0) - 1, wanted, routes[:, 2].to(rows.dtype))
        sums = self._travel(legs[1:], arrived, onward, reachable, experts, lambda: None)
        return copies.collect(self._exchanges.all_to_all(sums, group, (got_rows, sent_rows)), addend)


def _sum_by(keys: Tensor, integers: Tensor, count: int) -> Tensor:
    """`bincount` would wait for the device."""
    return integers.new_zeros(count, *integers.shape[1:]).index_add_(0, keys, integers)
