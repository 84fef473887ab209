"""What a trainer asks of the part that runs its passes. Our pipeline and DeepSpeed both implement it."""

from collections.abc import Sequence
from typing import Protocol

from torch import nn

from attnres_parallel.params.optimizer_shard import OptimizerShard
from attnres_parallel.params.sharding import Shard
from attnres_parallel.pipeline.executor import StageFunction


class Runner(Protocol):
    """Holds one rank's weights and gradients, and runs a batch's passes. All ranks call each method together."""

    @property
    def optimizer_shards(self) -> Sequence[OptimizerShard]:
        """The master weights that this rank updates, with their gradients."""

    @property
    def bytes_sent(self) -> int:
        """The bytes that this rank has sent to other pipeline stages so far."""

    def warm_up(self, stage_function: StageFunction) -> None:
        """May run one microbatch, so that no rank's compilation has to wait for another's."""

    def forward_backward(self, stage_function: StageFunction, microbatches: int) -> None:
        """Leaves the job's summed gradients in `optimizer_shards`."""

    def forward(self, stage_function: StageFunction, microbatches: int) -> None:
        """Runs the forward passes alone. Call it under `no_grad`."""

    def all_gather_params(self, may_overlap: bool = False) -> None:
        """Makes the master weights those that every rank computes with: now, or else under the next passes."""

    def wait_for(self, module: nn.Module) -> None:
        """A stage function calls this before it first uses the module's weights."""

    def parameter_shards(self) -> list[Shard]:
        """Returns all the weights that this rank computes with, which may be copies."""
