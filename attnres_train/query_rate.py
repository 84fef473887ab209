"""The default learning rate of the depth queries, for the trainer and the drop-ins.

Adam moves every element of a query by about the rate, and the moves add up in its logits. At a high rate the softmax
settles on the embedding before any sublayer has learned something worth reading. docs/results.md has the measurements.
"""

MAX_QUERY_LR = 0.002


def default_query_multiplier(peak_lr: float) -> float:
    """Returns the factor that holds the queries' peak rate at `MAX_QUERY_LR` or below."""
    return MAX_QUERY_LR / max(peak_lr, MAX_QUERY_LR)
