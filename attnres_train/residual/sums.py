"""The sum that every learned mix ends in."""

from collections.abc import Sequence

from torch import Tensor


def weighted_sum(weights: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """Sums over the first axis of `weights`, in float32. The sources are not stacked, which would copy each of them."""
    first, *rest = weights.float().unbind()
    total = first * sources[0]
    for weight, source in zip(rest, sources[1:], strict=True):
        total = total.addcmul(weight, source)
    return total.to(sources[0].dtype)
