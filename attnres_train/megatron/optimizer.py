"""Gives the depth queries their own learning rate in megatron-core's optimizer."""

from typing import Any

from megatron.core.optimizer import OptimizerConfig, ParamKey, get_standard_config_overrides

from attnres_train.query_rate import default_query_multiplier


def with_query_rate(
    config: OptimizerConfig, overrides: dict[Any, Any] | None = None, *, multiplier: float | None = None
) -> dict[Any, Any]:
    """Returns the `config_overrides` for `get_megatron_optimizer`: the given or standard ones, and the queries' rate.

    By default that is held at 0.002 or below. `multiplier` replaces the rule with a factor on `config.lr`.
    """
    overrides = get_standard_config_overrides(config) if overrides is None else overrides
    factor = default_query_multiplier(config.lr) if multiplier is None else multiplier
    if factor == 1:
        return overrides
    # `lr` serves a script without a scheduler, and a checkpoint tells the groups apart by `lr_mult`.
    rates = {"lr": factor * config.lr, "max_lr": factor * config.lr, "lr_mult": factor}
    if config.min_lr is not None:
        rates["min_lr"] = factor * config.min_lr
    return overrides | {ParamKey(name="*attnres.query_*"): rates}
