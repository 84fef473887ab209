"""Which engines can serve a model, and the smallest change of keys that would let each of the others."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

from attnres_parallel.runtime.errors import InputError
from attnres_train.config.typed import as_plain, build
from attnres_train.huggingface.settings import as_overrides, block_size, unusual_options
from attnres_train.model.config import KINDS, ModelConfig
from attnres_train.residual.config import ResidualConfig
from attnres_train.schema.config import Config
from attnres_train.schema.recipe import Recipe
from attnres_train.serving.engines import ENGINES
from attnres_train.serving.route import Obstacle, Route, Served, replacing_attention

_MOST_ROUNDS = 8  # of changes, each of which may reveal further obstacles


def route_for(engine: str, served: Served) -> Route | None:
    """Returns the engine's fastest route that computes the model."""
    if any(_export_obstacles(served)):
        return None
    return next(
        (route for route in ENGINES[engine] if route.applies(served) and not any(route.obstacles(served))), None
    )


def refusal(engine: str, served: Served) -> str:
    """Says why no route does, by the one that the fewest changed keys would open."""
    ways = [way for route in ENGINES[engine] if (way := _way_to(route, served))]
    if not ways:
        routes = (route for route in ENGINES[engine] if route.applies(served))
        first = next(_export_obstacles(served), None) or next(o for route in routes for o in route.obstacles(served))
        return f"{first.reason}."
    reasons, change = min(ways, key=lambda way: len(way[1]))
    return f"{', and '.join(reasons)}. It would with {as_overrides(change)}"


def engine_refusals(config: Config) -> dict[str, str | None]:
    """Returns None for each engine that will serve the run's last model, and the reason for each other one."""
    last = Recipe(config).configs()[-1]
    served = Served(last.model, last.residual, has_router_bias=True)
    return {engine: None if route_for(engine, served) else refusal(engine, served) for engine in ENGINES}


def describe_engines(refusals: Mapping[str, str | None]) -> str:
    able = [engine for engine, reason in refusals.items() if reason is None]
    if not able:  # the reason is then the same for all
        return f"Engines: none can serve it, since {refusals['transformers']}"
    lines = [f"  {engine} cannot: {reason}" for engine, reason in refusals.items() if reason]
    return "\n".join([f"Engines: {', '.join(able)} can serve it", *lines])


def _export_obstacles(served: Served) -> Iterator[Obstacle]:
    """What no export has."""
    model, residual = served.model, served.residual
    custom = model.kinds - KINDS.keys()
    reason = "an export has no code for your own sublayers"
    if custom & {*model.attention, model.last_attention}:
        yield from replacing_attention(model, reason, dict.fromkeys(custom, "gqa"))
    if model.mlp in custom:
        yield Obstacle(reason, {"model.mlp": "dense"})
    if residual._target_:
        yield Obstacle("an export has no code for your own scheme", {"residual._target_": None})
    elif residual.name != "prenorm" and not block_size(residual):
        yield Obstacle("only prenorm, block and full can be exported", {"residual.name": "block"})
    elif residual.name != "prenorm" and (usual := unusual_options(residual)):
        yield Obstacle("an export has none of the ablations' options", usual)


def _way_to(route: Route, served: Served) -> tuple[list[str], dict[str, Any]] | None:
    """Returns the obstacles' reasons, and a change that leaves none of them."""
    reasons: dict[str, None] = {}
    change: dict[str, Any] = {}
    with suppress(InputError):  # the keys may not go together
        for _ in range(_MOST_ROUNDS):
            changed = _changed(served, change)
            obstacles = list(_export_obstacles(changed))
            if not obstacles and not route.applies(changed):
                return None
            obstacles = obstacles or list(route.obstacles(changed))
            if not obstacles:
                return list(reasons), change
            for obstacle in obstacles:
                reasons[obstacle.reason] = None
                change |= obstacle.change
    return None


def _changed(served: Served, change: Mapping[str, Any]) -> Served:
    if not change:
        return served
    values = {"model": as_plain(served.model), "residual": as_plain(served.residual)}
    for key, value in change.items():
        *sections, last = key.split(".")
        reduce(getitem, sections, values)[last] = value
    return served._replace(
        model=build(ModelConfig, values["model"]), residual=build(ResidualConfig, values["residual"])
    )
