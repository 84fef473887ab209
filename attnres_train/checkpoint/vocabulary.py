"""Fills the embedding and the head of a model whose vocabulary is larger than that of its first weights."""

from torch import Tensor

from attnres_parallel.params.sharding import Shard

TABLES = ("weight/embedding", "weight/head")


def fill_table(shard: Shard, table: Tensor) -> None:
    """A new id gets the mean of the table's rows. Its logit is then the mean one, so it takes little probability."""
    rows, columns = shard.box
    known = table[rows, columns]
    shard.values[: len(known)] = known
    if len(known) < len(shard.values):
        shard.values[len(known) :] = table[:, columns].float().mean(0)
