"""One rank's share of the model: its pipeline stages, and the hooks of their sublayers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from torch import Tensor, nn

from attnres_parallel.params.sharding import Shard
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.builder import Builder
from attnres_train.model.config import ModelConfig
from attnres_train.model.stage import DecoderStage
from attnres_train.model.sublayer import Sublayer
from attnres_train.model.update_hook import ScaleRows, UpdateHook
from attnres_train.residual.config import ResidualConfig


class Transformer:
    """Builds the modules and declares their parameters, which have no memory yet."""

    def __init__(
        self, config: ModelConfig, residual: ResidualConfig, stages: Mapping[int, range], last: int, build: Builder
    ) -> None:
        """`stages` has the sublayers of each of this rank's stages, and `last` is the pipeline's last stage."""
        self.config = config
        self.groups = build.groups
        self.backend = build.backend
        self.stages = nn.ModuleDict()
        for index, sublayers in stages.items():
            stage = DecoderStage(config, residual, sublayers, index == last, replace(build, stage=index))
            self.stages[str(index)] = stage
        build.store.check_complete(self.stages)
        self.backend.adopt(build.store)

        self._sublayers = [module for module in self.stages.modules() if isinstance(module, Sublayer)]
        served: dict[type[UpdateHook], list[Sublayer]] = defaultdict(list)
        for sublayer in self._sublayers:
            if sublayer.update_hook:
                served[sublayer.update_hook].append(sublayer)
        self._hooks = [kind(sublayers, build) for kind, sublayers in served.items()]

    def stage(self, index: int) -> DecoderStage:
        return cast(DecoderStage, self.stages[str(index)])

    def buffer_shards(self) -> list[Shard]:
        """Returns views of the state that no gradient trains, which all ranks of a stage hold alike."""
        return [shard for sublayer in self._sublayers for shard in sublayer.buffer_shards()] + self.backend.shards()

    # These pass each moment of a step on to the hooks. `UpdateHook` explains them.

    def begin_step(self) -> None:
        for hook in self._hooks:
            hook.begin_step()

    def collect(self, aux: AuxOutputs) -> None:
        for hook in self._hooks:
            reports: dict[int, Any] = {
                place: aux.reports[sublayer] for place, sublayer in enumerate(hook.sublayers) if sublayer in aux.reports
            }
            if reports:
                hook.collect(reports, aux)
        aux.reports.clear()  # a recomputed segment keeps `aux` until its backward pass

    def reduce(self) -> dict[str, Tensor]:
        return {name: value for hook in self._hooks for name, value in hook.reduce().items()}

    def after_update(self, scale_rows: ScaleRows) -> None:
        for hook in self._hooks:
            hook.after_update(scale_rows)

    def by_sublayer(self) -> dict[str, dict[str, float]]:
        return {quantity: figures for hook in self._hooks for quantity, figures in hook.by_sublayer().items()}
