"""One pipeline stage of the decoder: a run of sublayers, with the embedding or the head at the ends."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from attnres_parallel.pipeline.state import DepthState
from attnres_train.model.activation_checkpointing import recomputed
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.builder import Builder
from attnres_train.model.config import ModelConfig
from attnres_train.model.mtp.module import Predictors
from attnres_train.model.shapes import ParameterSpec
from attnres_train.model.sublayer import Sequences, Sublayer
from attnres_train.model.vocabulary import Embedding, Head, Losses
from attnres_train.residual.config import ResidualConfig
from attnres_train.residual.scheme import Scheme, Weight, scheme_for


class Microbatch(NamedTuple):
    """What every stage is given of one microbatch."""

    tokens: Tensor  # [sequences, depths, this context-parallel rank's positions]
    labels: Tensor  # the first depth is the next token, and any others are for multi-token prediction
    sequences: Sequences
    loss_scales: Tensor | None = None  # the gradient of each depth's loss sum, if a backward pass follows

    @classmethod
    def of(cls, tokens: Tensor, labels: Tensor, sequences: Sequences) -> "Microbatch":
        """Makes one for a forward pass alone, from [sequences, positions]."""
        return cls(tokens.unsqueeze(1), labels.unsqueeze(1), sequences)


class StageOutput(NamedTuple):
    """What a stage's forward pass passes on."""

    state: DepthState
    losses: Losses | None  # from the last stage alone


class StageHooks(NamedTuple):
    """What a stage tells the schedule during its forward pass."""

    uses: Callable[[nn.Module], None] = lambda _: None  # ahead of the first use of a module's weights
    has: Callable[[DepthState], None] = lambda _: None  # its state so far


class DecoderStage(nn.Module):
    """The sublayers of one stage, wired together by the residual scheme."""

    def __init__(
        self, model: ModelConfig, residual: ResidualConfig, sublayers: range, is_last: bool, build: Builder
    ) -> None:
        super().__init__()
        self.recompute = build.recompute == "full"
        self.embedding = Embedding(build) if build.stage == 0 else None
        self.scheme: Scheme = scheme_for(residual, model)
        self.scheme.build(range(sublayers.start, sublayers.stop + is_last), partial(_declare_for_scheme, model, build))
        self.scheme.choose_kernels(build.groups.device, build.store.dtype, build.fast_paths)
        self.sublayers = nn.ModuleDict()
        for sublayer in sublayers:
            spec = model.spec(sublayer)
            self.sublayers[str(sublayer)] = spec.module_class()(model.read_name(sublayer), spec, build)
        self.predictors = Predictors(model, build) if is_last and model.mtp_layers else None
        self.head = Head(build) if is_last else None
        self.segments = self.scheme.segments(sublayers, by_layer=self.recompute)

    def forward(
        self, state: DepthState, batch: Microbatch, aux: AuxOutputs, hooks: StageHooks = StageHooks()
    ) -> StageOutput:
        run_segment = recomputed(self._run_segment, self.recompute)

        def advance(state: DepthState, segment: range) -> DepthState:
            state, reported = run_segment(state, segment, batch.sequences, aux, hooks.uses)
            aux.merge(reported)
            return state

        state = self.run(state, batch.tokens[:, 0], advance, hooks)
        if not self.head:
            return StageOutput(state, None)
        hidden_states = self.scheme.finish(state)
        if self.predictors and batch.tokens.shape[1] > 1:
            hooks.uses(self.predictors)
            with record_function("multi-token prediction"):
                further = self.predictors(hidden_states, batch.tokens[:, 1:], batch.sequences, aux)
                hidden_states = torch.cat([hidden_states, *further])
        hooks.uses(self.head)
        with record_function("head"):
            return StageOutput(DepthState(), self.head(hidden_states, batch.labels, batch.loss_scales))

    def run(
        self,
        state: DepthState,
        tokens: Tensor,
        advance: Callable[[DepthState, range], DepthState],
        hooks: StageHooks = StageHooks(),
    ) -> DepthState:
        """All but the head. Training, the diagnostics and generation differ only in how they `advance` a segment."""
        if self.embedding:
            hooks.uses(self.embedding)
            state = self.scheme.start(self.embedding(tokens))
        hooks.uses(self.scheme)
        for segment in self.segments:
            hooks.has(state)
            state = advance(state, segment)
        return state

    def sublayer(self, number: int) -> Sublayer:
        return cast(Sublayer, self.sublayers[str(number)])

    def _run_segment(
        self,
        state: DepthState,
        segment: range,
        sequences: Sequences,
        outer: AuxOutputs,
        uses: Callable[[nn.Module], None],
    ) -> tuple[DepthState, AuxOutputs]:
        aux = outer.fork()

        def run(sublayer: int, hidden_states: Tensor) -> Tensor:
            module = self.sublayer(sublayer)
            uses(module)
            with record_function(f"sublayer {sublayer}: {type(module).__name__}"):
                output: Tensor = module(hidden_states, sequences, aux)
            return output

        return self.scheme.advance(state, segment, run), aux


def _declare_for_scheme(model: ModelConfig, build: Builder, read: int, name: str, weight: Weight) -> nn.Parameter:
    parameter = ParameterSpec({name: weight.shape}, role=weight.role, initializer=weight.initializer, allows_fp8=False)
    if (read, name) == (model.sublayers, "norm"):
        parameter = replace(parameter, feeds="head")
    return build.parameter([model.read_name(read)], parameter)
