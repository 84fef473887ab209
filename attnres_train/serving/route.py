"""How an engine is described: as routes, each of which is some code of the engine's that can run some models."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from attnres_train.huggingface.description import ENGINE_KEY
from attnres_train.huggingface.layout import FolderLayout
from attnres_train.huggingface.settings import GUARD_KEY
from attnres_train.model.config import ModelConfig
from attnres_train.residual.config import ResidualConfig


class Served(NamedTuple):
    """All that decides which engines can run a model."""

    model: ModelConfig
    residual: ResidualConfig
    has_router_bias: bool

    def value(self, key: str) -> Any:
        return reduce(getattr, key.split("."), self)


class Obstacle(NamedTuple):
    """One reason why a route cannot run a model, and the keys that would remove it."""

    reason: str  # a clause, in which "it" is the engine
    change: Mapping[str, Any]


class Route(ABC):
    """One of an engine's classes or back ends."""

    name: str  # as in "vllm runs it through ..."
    invitation = "Serve it with"  # ahead of its command

    def applies(self, served: Served) -> bool:
        """A route that does not apply is never suggested. Nobody should be told to give up AttnRes."""
        return True

    def obstacles(self, served: Served) -> Iterator[Obstacle]:
        """Yields what it would reject, and what it would compute wrongly."""
        return iter(())

    @abstractmethod
    def command(self, served: Served, out: Path) -> str:
        """Returns the shell's line that serves the export."""


class FolderRoute(Route):
    """A route that loads config.json and safetensors."""

    @abstractmethod
    def layout(self, served: Served) -> FolderLayout:
        """Returns its keys, its code and the rewrites of the weights."""


Engine = Sequence[Route]  # the fastest first


def needs(served: Served, reason: str, wanted: Mapping[str, Any]) -> Iterator[Obstacle]:
    """Yields an obstacle unless the keys have these values."""
    if change := {key: value for key, value in wanted.items() if served.value(key) != value}:
        yield Obstacle(reason, change)


def replacing_attention(model: ModelConfig, reason: str, substitutes: Mapping[str, str]) -> Iterator[Obstacle]:
    """Yields an obstacle if the model has any of the kinds that `substitutes` replaces."""
    if model.kinds.isdisjoint(substitutes):
        return
    pattern = [substitutes.get(kind, kind) for kind in model.attention]
    change: dict[str, Any] = {}
    if pattern != list(model.attention):
        change["model.attention"] = pattern[:1] if len(set(pattern)) == 1 else pattern
    if model.last_attention and model.last_attention in substitutes:
        change["model.last_attention"] = substitutes[model.last_attention]
    yield Obstacle(reason, change)


def only_for(engine: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Marks a folder that other readers would get wrong, so that transformers and our own import refuse it."""
    return guarded_for(engine, settings) | {ENGINE_KEY: engine}


def guarded_for(engine: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Makes transformers refuse a folder whose class is not its own."""
    refusal = f"this folder is rewritten for {engine}: for transformers, run `attnres export` without --for"
    return settings | {GUARD_KEY: refusal}
