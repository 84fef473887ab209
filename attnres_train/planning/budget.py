"""What a whole run costs: its time at the simulated speed, and the room for its checkpoints."""

from attnres_train.model.cost import Cost
from attnres_train.planning.setup import Setup
from attnres_train.schema.cost import training_flops_per_token


def budget(setup: Setup, step_seconds: float) -> dict[str, float]:
    """Without restarts, validation or waiting for data."""
    train, cluster = setup.config.train, setup.cluster
    flops = training_flops_per_token(setup.config) * train.global_batch * train.seq_len / step_seconds / cluster.world
    busiest_rank = max(_saved_bytes(setup, setup.rank_cost(rank)) for rank in range(setup.pipeline.plan.ranks))
    node_ranks = min(cluster.world, cluster.node_gpus)
    return {
        "days": train.steps * step_seconds / 86400,
        "gpu_hours": train.steps * step_seconds * cluster.world / 3600,
        "tflops_per_gpu": flops / 1e12,
        "mfu": flops / cluster.peak_flops,
        "checkpoint_bytes": _saved_bytes(setup, sum(setup.pipeline.costs, Cost())),
        "host_bytes": round(node_ranks * busiest_rank / setup.layout.stage_ranks),
    }


def _saved_bytes(setup: Setup, cost: Cost) -> int:
    """Master weights and optimizer state, in float32."""
    for_adamw = cost.tables + cost.small if setup.config.optim.name == "muon" else cost.parameters
    return 8 * cost.parameters + 4 * for_adamw
