"""Takes tokens to their experts and brings the results back. No token is dropped, and nothing is summed with atomics.

Shapes: T tokens, K choices a token, H hidden, E experts, R rows on this rank, P (row, expert) pairs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnres_parallel.ops.async_collectives import AsyncCollectives
from attnres_parallel.ops.permutation import Permutation
from attnres_parallel.runtime.collectives import all_to_all
from attnres_parallel.runtime.groups import Groups

# (rows, a weight for each of their choices, the sorting by expert, where each expert's rows end, an addend) -> rows
LocalExperts = Callable[[Tensor, Tensor, Permutation, Tensor, Tensor | None], Tensor]
SharedExpert = Callable[[], Tensor | None]


class TokenDispatcher(Protocol):
    """Another way of moving tokens, such as DeepEP, is one more of these and a line in `make_dispatcher`."""

    def __call__(
        self,
        hidden_states: Tensor,
        choices: Tensor,
        weights: Tensor,
        counts: Tensor,
        experts: LocalExperts,
        shared: SharedExpert,
    ) -> Tensor:
        """Each row's weighted sum over its experts, plus what `shared` gives. That may run while the rows travel.

        `choices` and `weights` are [T, K], and `counts` [E] is how often each expert was chosen.
        """


def make_dispatcher(groups: Groups, collectives: AsyncCollectives) -> TokenDispatcher:
    return AllToAllTokenDispatcher(groups.expert_levels, collectives) if groups.ep.size() > 1 else on_this_rank


def on_this_rank(
    hidden_states: Tensor, choices: Tensor, weights: Tensor, counts: Tensor, experts: LocalExperts, shared: SharedExpert
) -> Tensor:
    return experts(hidden_states, weights, Permutation.by(choices), counts.cumsum(0, dtype=torch.int32), shared())


class _Pairs(NamedTuple):
    """Each is [P], in the order of the rows."""

    tokens: Tensor
    experts: Tensor  # numbered among those that the rest of the way can reach
    weights: Tensor


class AllToAllTokenDispatcher:
    """On each level of its way a row goes to a rank once, however many of its experts lie there. It comes back summed.

    A level waits for the device once, to learn its sizes.
    """

    def __init__(self, levels: Sequence[ProcessGroup], collectives: AsyncCollectives) -> None:
        self._levels = levels
        self._collectives = collectives

    def __call__(
        self,
        hidden_states: Tensor,
        choices: Tensor,
        weights: Tensor,
        counts: Tensor,
        experts: LocalExperts,
        shared: SharedExpert,
    ) -> Tensor:
        numbers = torch.arange(choices.numel(), device=hidden_states.device) // choices.shape[1]
        pairs = _Pairs(numbers, choices.flatten().long(), weights.flatten())
        return self._travel(self._levels, hidden_states, pairs, len(counts), experts, shared)

    def _travel(
        self,
        levels: Sequence[ProcessGroup],
        hidden_states: Tensor,
        pairs: _Pairs,
        reachable: int,
        experts: LocalExperts,
        shared: SharedExpert,
    ) -> Tensor:
        if not levels:
            by_expert = Permutation.of_pairs(pairs.experts, pairs.tokens, len(hidden_states))
            ends = count_by(pairs.experts, reachable).cumsum(0, dtype=torch.int32)
            return experts(hidden_states, pairs.weights.unsqueeze(1), by_expert, ends, None)

        group = levels[0]
        reachable = reachable // levels[0].size()
        order = (pairs.experts // reachable).short().argsort(stable=True)
        sources, wanted, weights = (values.index_select(0, order) for values in pairs)
        ranks = wanted // reachable
        # 1 where a copy of a row begins.
        is_new = (ranks * len(hidden_states) + sources).diff(prepend=ranks.new_full((1,), -1)).sign()

        sizes = _sum_by(ranks, torch.stack([is_new, torch.ones_like(is_new)], dim=1), group.size())
        sent_rows, sent_pairs, got_rows, got_pairs = torch.cat([sizes, all_to_all(sizes, group)], dim=1).T.tolist()
        copied = sources.new_empty(sum(sent_rows)).scatter_(0, is_new.cumsum(0) - 1, sources)
        copies = Permutation.of_copies(copied, len(hidden_states))
        routes = torch.stack([is_new.float(), (wanted % reachable).float(), weights.float()], dim=1)  # one message
        (arrived, routes), addend = self._collectives.all_to_all_beside(
            [copies.permute(hidden_states), routes], group, [(sent_rows, got_rows), (sent_pairs, got_pairs)], shared
        )

        is_new, wanted = routes.detach()[:, :2].long().unbind(1)
        onward = _Pairs(is_new.cumsum(0) - 1, wanted, routes[:, 2].to(hidden_states.dtype))
        sums = self._travel(levels[1:], arrived, onward, reachable, experts, lambda: None)
        return copies.unpermute(self._collectives.all_to_all(sums, group, (got_rows, sent_rows)), addend)


def count_by(keys: Tensor, count: int) -> Tensor:
    return _sum_by(keys, torch.ones_like(keys), count)


def _sum_by(keys: Tensor, integers: Tensor, count: int) -> Tensor:
    """`bincount` would wait for the device."""
    return integers.new_zeros(count, *integers.shape[1:]).index_add_(0, keys, integers)
