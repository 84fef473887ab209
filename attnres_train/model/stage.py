"""One pipeline stage of the decoder: a run of sublayers, with the embedding or the head at the ends."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.profiler import record_function

from attnres_parallel.pipeline.state import DepthState
from attnres_train.model.attention.gqa import GQA
from attnres_train.model.attention.kda import KDA
from attnres_train.model.attention.mla import MLA
from attnres_train.model.builder import Builder
from attnres_train.model.mlp import MLP
from attnres_train.model.moe import MoE
from attnres_train.model.recompute import recomputed
from attnres_train.model.sublayer import Notes, Sequences
from attnres_train.model.vocabulary import Embedding, Head
from attnres_train.residual.config import ResidualConfig
from attnres_train.residual.scheme import Scheme, scheme_for

_SUBLAYERS: dict[str, Callable[[str, Builder], nn.Module]] = {
    "gqa": GQA,
    "mla": MLA,
    "kda": KDA,
    "dense": lambda name, build: MLP(name, build.model.mlp_hidden, build, split=True),
    "moe": MoE,
}


class Microbatch(NamedTuple):
    tokens: Tensor  # [sequences, this context-parallel rank's positions]
    labels: Tensor
    sequences: Sequences
    loss_scale: Tensor | None = None  # the gradient of the loss sum, if a backward pass follows


class StageOutput(NamedTuple):
    state: DepthState
    loss_sum: Tensor | None  # from the last stage alone


class Cues(NamedTuple):
    """What a stage tells the schedule during its forward pass."""

    uses: Callable[[nn.Module], None] = lambda _: None  # ahead of the first use of a module's weights
    has: Callable[[DepthState], None] = lambda _: None  # its state so far


class DecoderStage(nn.Module):
    def __init__(self, residual: ResidualConfig, sublayers: range, is_last: bool, build: Builder) -> None:
        super().__init__()
        model, self.recompute = build.model, build.recompute == "full"
        self.embedding = Embedding(build) if build.stage == 0 else None
        self.scheme: Scheme = scheme_for(residual, model)
        self.scheme.build(range(sublayers.start, sublayers.stop + is_last), build)
        self.sublayers = nn.ModuleDict(
            {
                str(sublayer): _SUBLAYERS[model.kind(sublayer)](model.read_name(sublayer), build)
                for sublayer in sublayers
            }
        )
        self.head = Head(build) if is_last else None
        self.segments = self.scheme.segments(sublayers, by_layer=self.recompute)

    def forward(self, state: DepthState, batch: Microbatch, notes: Notes, cues: Cues = Cues()) -> StageOutput:  # noqa: B008
        if self.embedding:
            cues.uses(self.embedding)
            state = self.scheme.start(self.embedding(batch.tokens))
        cues.uses(self.scheme)
        run_segment = recomputed(self._run_segment, self.recompute)
        for segment in self.segments:
            cues.has(state)
            state, noted = run_segment(state, segment, batch.sequences, notes.wants_logits, cues.uses)
            notes.update(noted)
        if self.head:
            cues.uses(self.head)
            with record_function("head"):
                return StageOutput(DepthState(), self.head(self.scheme.finish(state), batch.labels, batch.loss_scale))
        return StageOutput(state, None)

    def _run_segment(
        self,
        state: DepthState,
        segment: range,
        sequences: Sequences,
        wants_logits: bool,
        uses: Callable[[nn.Module], None],
    ) -> tuple[DepthState, Notes]:
        notes = Notes(wants_logits)

        def run(sublayer: int, rows: Tensor) -> Tensor:
            module = self.sublayers[str(sublayer)]
            uses(module)
            with record_function(f"sublayer {sublayer}: {type(module).__name__}"):
                output: Tensor = module(rows, sequences, notes)
            return output

        return self.scheme.advance(state, segment, run), notes
