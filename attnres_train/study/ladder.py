"""Chooses the smaller copies of a run that a budget pays for.

They are narrower, and keep the depth, blocks, kinds of sublayer and routing, since those are what AttnRes meets.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from attnres_parallel.runtime.errors import InputError, require
from attnres_parallel.runtime.layout import ParallelConfig
from attnres_train.config.typed import FrozenDict, as_plain, flatten
from attnres_train.schema.config import Config
from attnres_train.schema.cost import part_costs, training_flops_per_token
from attnres_train.schema.recipe import Recipe, with_keys
from attnres_train.schema.sections import HistoryConfig

_WIDTH_RATIO = math.sqrt(2)  # between two sizes. With the tokens, that is about four times the compute
_MOST_TOKENS_A_PARAMETER = 20
_USUAL_STEPS, _FEWEST_STEPS = 400, 20  # of the smallest size
_WARMUP_SHARE = 0.05
_VALIDATION_SHARE, _MOST_VALIDATION_TOKENS = 0.1, 2**22  # of the smallest size's tokens
_INNER_WIDTHS = ("mlp_hidden", "moe.expert_hidden", "moe.latent_dim", "mla.kv_rank", "mla.q_rank")


@dataclass(frozen=True)
class Rung:
    """One size of the ladder."""

    width: int
    steps: int
    active_parameters: int
    flops: float  # of one run


@dataclass(frozen=True)
class Ladder:
    """All sizes share the batch, so that their learning rates differ only by their length."""

    rungs: tuple[Rung, ...]  # from the smallest
    batch: int

    def cost(self, runs_a_size: int, tuning_runs: int) -> float:
        return tuning_runs * self.rungs[0].flops + runs_a_size * sum(rung.flops for rung in self.rungs)

    def validation_tokens(self, length: int) -> int:
        """All sizes are judged on the same ones."""
        return round(min(_VALIDATION_SHARE * self.rungs[0].steps * self.batch * length, _MOST_VALIDATION_TOKENS))


def plan_ladder(target: Config, budget: float, sizes: int, runs_a_size: int, tuning_runs: int, ranks: int) -> Ladder:
    """Returns the widest ladder that `budget` pays for. The narrowest one gets fewer tokens if it must."""

    candidates = _ladders_of_widths(target, sizes)
    require(
        candidates,
        f"model.hidden={target.model.hidden} has no {sizes} narrower copies. Lower --sizes, or give a larger model.",
    )
    last = Recipe(target).step_ranges[-1]
    tokens_a_parameter = min(_MOST_TOKENS_A_PARAMETER, last.tokens_after(last.last) / _active_parameters(target))
    for widths in reversed(candidates):
        ladder = _ladder(target, widths, tokens_a_parameter, ranks)
        if ladder.cost(runs_a_size, tuning_runs) <= budget:
            return ladder
    while ladder.rungs[0].steps > _FEWEST_STEPS:
        tokens_a_parameter *= 0.9
        ladder = _ladder(target, candidates[0], tokens_a_parameter, ranks)
        if ladder.cost(runs_a_size, tuning_runs) <= budget:
            return ladder
    least = 1.005 * ladder.cost(runs_a_size, tuning_runs)  # so that it still suffices once it is rounded
    raise InputError(
        f"--budget {budget:.3g} is too small: the least study of this model needs {least:.3g} FLOPs. "
        "Raise it, or lower --sizes, --seeds or train.seq_len."
    )


def small_run(target: Config, ladder: Ladder, rung: Rung, ranks: int) -> Config:
    """Returns the first stage of `target` as a run of that size, on data-parallel ranks."""
    require(
        ladder.batch % ranks == 0,
        f"{ranks} ranks cannot share this study's batch of {ladder.batch} sequences. Launch a divisor of it.",
    )
    narrow = narrowed(target, rung.width)
    length, rows = narrow.train.seq_len, ladder.batch // ranks
    most_rows = max(1, narrow.train.micro_batch * target.model.hidden // rung.width)
    unset: dict[str, Any] = dict.fromkeys(("tokens", "stop_at", "start_batch", "batch_increment", "ramp_tokens"))
    keys = {
        "train": unset
        | {
            "steps": rung.steps,
            "global_batch": ladder.batch,
            "micro_batch": max(size for size in range(1, min(rows, most_rows) + 1) if rows % size == 0),
            "spike_sigmas": None,  # a skipped step would give one arm other data
            "max_skipped_steps": 3,
        },
        "optim": dict.fromkeys(("warmup_tokens", "decay_steps", "decay_tokens"))
        | {"warmup_steps": math.ceil(_WARMUP_SHARE * rung.steps), "mup_width": mup_width(target, ladder)},
        "eval": {"every": math.ceil(rung.steps / 4), "tokens": ladder.validation_tokens(length)},
        "diagnostics": {"every": rung.steps},
        "checkpoint": dict.fromkeys(("init_from", "fork_from", "dir")) | {"keep": 1, "keep_every": 0},
        "wandb": {"name": None},
    }
    return with_keys(narrow, keys)


def mup_width(target: Config, ladder: Ladder) -> int:
    return target.optim.mup_width or ladder.rungs[0].width


def narrowed(target: Config, width: int) -> Config:
    """Keeps the width of a head while the model has room for one, and drops all that only the large run needs."""
    model, ratio = target.model, width / target.model.hidden
    head_dim = min(model.head_dim, width)
    heads = max(1, round(model.channels * ratio / head_dim))
    divisors = [count for count in range(1, heads + 1) if heads % count == 0]
    kv_heads = min(divisors, key=lambda count: abs(math.log(heads / count * model.key_heads / model.heads)))
    keys: dict[str, Any] = {"hidden": width, "head_dim": head_dim, "heads": heads, "kv_heads": kv_heads}
    values = flatten(as_plain(model))
    for key in filter(values.get, _INNER_WIDTHS):
        section, _, name = key.rpartition(".")
        (keys.setdefault(section, {}) if section else keys)[name] = _aligned(values[key] * ratio)
    single = replace(
        target,
        stages=FrozenDict(),
        history=HistoryConfig(),
        callbacks=FrozenDict(),
        parallel=ParallelConfig(),
        data=replace(target.data, phases=(), skip_steps=()),
        eval=replace(target.eval, tasks=()),
        profile=replace(target.profile, steps=()),
    )
    return with_keys(single, {"model": keys | {"fp8": None, "source": None}})


def _ladders_of_widths(target: Config, sizes: int) -> list[list[int]]:
    """Returns them from the narrowest, as far as they stay narrower than the target."""
    step = math.lcm(8, target.residual.heads)
    ladders = []
    for first in sorted({_aligned(8 * 1.1**power) for power in range(100)}):
        widths = [first + -first % step]
        while len(widths) < sizes:
            following = max(widths[-1] + step, _aligned(widths[-1] * _WIDTH_RATIO))
            widths.append(following + -following % step)
        if widths[-1] < target.model.hidden:
            ladders.append(widths)
    return ladders


def _ladder(target: Config, widths: list[int], tokens_a_parameter: float, ranks: int) -> Ladder:
    configs = [narrowed(target, width) for width in widths]
    parameters = list(map(_active_parameters, configs))
    length = target.train.seq_len
    sequences = tokens_a_parameter * parameters[0] / length
    most = min(target.train.global_batch, sequences / _USUAL_STEPS)
    batch = ranks * 2 ** max(0, math.floor(math.log2(most / ranks)))
    rungs = []
    for config, active in zip(configs, parameters, strict=True):
        steps = round(max(_FEWEST_STEPS, sequences / batch) * active / parameters[0])
        flops = float(steps * batch * length * training_flops_per_token(config))
        rungs.append(Rung(config.model.hidden, steps, active, flops))
    return Ladder(tuple(rungs), batch)


def _active_parameters(config: Config) -> int:
    return sum(cost.active for cost in part_costs(config))


def _aligned(width: float) -> int:
    """Rounds to a multiple that kernels like, which is coarser for larger widths."""
    multiple = 8 if width < 64 else 16 if width < 256 else 64
    return max(multiple, multiple * round(width / multiple))
