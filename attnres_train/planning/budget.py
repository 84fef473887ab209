"""What a whole run costs: its time at the simulated speed, and the room for its checkpoints."""

from attnres_train.model.cost import Cost
from attnres_train.optim.custom import custom_rule
from attnres_train.planning.setup import Cluster, Setup
from attnres_train.schema.cost import training_flops_per_token
from attnres_train.schema.recipe import Recipe


def budget(setup: Setup, step_seconds: float) -> dict[str, float]:
    """It leaves out restarts, validation and waiting for data."""
    train, cluster = setup.config.train, setup.cluster
    flops = training_flops_per_token(setup.config) * train.steps * train.global_batch * train.seq_len
    busiest_rank = max(_saved_bytes(setup, setup.rank_cost(rank)) for rank in range(setup.pipeline.plan.ranks))
    node_ranks = min(cluster.world, cluster.node_gpus)
    return time_budget(train.steps * step_seconds, flops, cluster) | {
        "checkpoint_bytes": _saved_bytes(setup, sum(setup.pipeline.costs, Cost())),
        "host_bytes": round(node_ranks * busiest_rank / setup.layout.stage_ranks),
    }


def time_budget(seconds: float, flops: float, cluster: Cluster) -> dict[str, float]:
    speed = flops / seconds / cluster.world
    return {
        "days": seconds / 86400,
        "gpu_hours": seconds * cluster.world / 3600,
        "tflops_per_gpu": speed / 1e12,
        "mfu": speed / cluster.peak_flops,
    }


def within_days(days: float, recipe: Recipe, run_days: float) -> dict[str, float]:
    """What fits into that time at the run's mean speed, which holds if its stages keep their shares."""
    steps = recipe.config.train.steps
    share = days / run_days
    return {"days": days, "tokens": int(share * recipe.at(steps).tokens_after(steps)), "steps": int(share * steps)}


def _saved_bytes(setup: Setup, cost: Cost) -> int:
    """Master weights and optimizer state, in float32."""
    if setup.config.optim._target_:
        return 4 * cost.parameters * (1 + len(custom_rule(setup.config.optim).state_names))
    for_adamw = cost.tables + cost.small if setup.config.optim.name == "muon" else cost.parameters
    return 8 * cost.parameters + 4 * for_adamw
