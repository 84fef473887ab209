"""One pipeline stage of the decoder: a run of sublayers, with the embedding or the head at the ends."""

from itertools import pairwise
from typing import NamedTuple, cast

from torch import Tensor, nn

from attnres_parallel.pipeline.state import DepthState
from attnres_train.data.batch import Batch
from attnres_train.model.attention import Attention
from attnres_train.model.builder import Builder
from attnres_train.model.mlp import MLP
from attnres_train.model.moe import MoE
from attnres_train.model.recompute import recomputed
from attnres_train.model.router import Router, Routing
from attnres_train.model.vocabulary import Embedding, Head
from attnres_train.residual.config import ResidualConfig
from attnres_train.residual.schemes import SCHEMES


class StageOutput(NamedTuple):
    state: DepthState
    routings: dict[Router, Routing]
    loss_sum: Tensor | None  # from the last stage alone


class DecoderStage(nn.Module):
    def __init__(self, residual: ResidualConfig, sublayers: range, is_last: bool, build: Builder) -> None:
        super().__init__()
        self.recompute = build.recompute == "full"
        self.embedding = Embedding(build) if build.stage == 0 else None
        self.scheme = SCHEMES[residual.name](residual, range(sublayers.start, sublayers.stop + is_last), build)
        self.sublayers = nn.ModuleDict({str(sublayer): _make_sublayer(sublayer, build) for sublayer in sublayers})
        self.head = Head(build) if is_last else None

        # Full recomputation works a layer at a time.
        starts = [
            sublayer
            for sublayer in sublayers
            if sublayer == sublayers.start
            or self.scheme.starts_segment(sublayer)
            or (self.recompute and sublayer % 2 == 0)
        ]
        self.segments = [range(*ends) for ends in pairwise([*starts, sublayers.stop])]

    def forward(self, state: DepthState, batch: Batch) -> StageOutput:
        if self.embedding:
            state = self.scheme.start(self.embedding(batch.tokens))
        routings: dict[Router, Routing] = {}
        for segment in self.segments:
            state, routed = recomputed(self._run_segment, self.recompute)(state, segment, len(batch.tokens))
            routings |= routed
        if self.head:
            return StageOutput(DepthState(), routings, self.head.loss_sum(self.scheme.finish(state), batch.labels))
        return StageOutput(state, routings, None)

    def _run_segment(
        self, state: DepthState, segment: range, sequences: int
    ) -> tuple[DepthState, dict[Router, Routing]]:
        routings = {}

        def run(number: int, rows: Tensor) -> Tensor:
            match sublayer := self.sublayers[str(number)]:
                case MoE():
                    output, routings[sublayer.router] = sublayer(rows, sequences)
                case MLP():
                    output = sublayer(rows)
                case _:
                    output = sublayer(rows, sequences)
            return cast(Tensor, output)

        return self.scheme.advance(state, segment, run), routings


def _make_sublayer(sublayer: int, build: Builder) -> nn.Module:
    name = build.model.read_name(sublayer)
    match build.model.kind(sublayer):
        case "attention":
            return Attention(name, build)
        case "dense":
            return MLP(name, build.model.mlp_hidden, build, split=True)
        case "moe":
            return MoE(name, build)
