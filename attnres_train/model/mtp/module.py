"""The layers that predict further tokens. Shapes: T tokens, H hidden, D depths, B sequences, S positions."""

import torch
from torch import Tensor, nn

from attnres_train.model.activation_checkpointing import recomputed
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.builder import Builder
from attnres_train.model.config import ModelConfig
from attnres_train.model.mtp.spec import PREFIX, predictor_parameters
from attnres_train.model.sublayer import Sequences
from attnres_train.model.vocabulary import Embedding
from attnres_train.residual.scheme import normalise


class Predictors(nn.Module):
    """All depths, on the last stage. They share the embedding with the first stage, and the head with the model."""

    def __init__(self, model: ModelConfig, build: Builder) -> None:
        super().__init__()
        self.recompute = build.recompute == "full"
        self.embedding = Embedding(build)
        self.depths = nn.ModuleList(Predictor(f"{PREFIX}{number}", model, build) for number in range(model.mtp_layers))

    def forward(self, hidden_states: Tensor, tokens: Tensor, sequences: Sequences, aux: AuxOutputs) -> list[Tensor]:
        """The head's input [T, H], and the tokens ahead [B, D, S] -> each depth's input to the head."""
        batch, depths, _ = tokens.shape
        embedded = self.embedding(tokens.flatten(0, 1)).unflatten(0, (-1, batch, depths))
        outputs = []
        for depth, upcoming in zip(self.depths, embedded.unbind(2), strict=True):
            run = recomputed(depth, self.recompute)
            hidden_states, reported = run(hidden_states, upcoming.flatten(0, 1), sequences, aux)
            aux.merge(reported)
            outputs.append(hidden_states)
        return outputs


class Predictor(nn.Module):
    """One depth: it joins the state before it with the next token, and runs one layer with plain residuals."""

    projection: Tensor
    hidden_norm: Tensor
    embedding_norm: Tensor
    attention_norm: Tensor
    mlp_norm: Tensor
    norm: Tensor

    def __init__(self, name: str, model: ModelConfig, build: Builder) -> None:
        super().__init__()
        self.eps = build.model.norm_eps
        self.linear = build.backend.linear
        for attribute, parameter in predictor_parameters(build.model).items():
            self.register_parameter(attribute, build.parameter([name], parameter))
        attention, mlp = model.last_layer
        self.attention = attention.module_class()(f"{name}.attention", attention, build)
        self.mlp = mlp.module_class()(f"{name}.mlp", mlp, build)

    def forward(
        self, hidden_states: Tensor, embedded: Tensor, sequences: Sequences, outer: AuxOutputs
    ) -> tuple[Tensor, AuxOutputs]:
        aux = outer.fork()
        halves = (
            normalise(embedded, self.embedding_norm, self.eps),
            normalise(hidden_states, self.hidden_norm, self.eps),
        )
        stream = self.linear(torch.cat(halves, 1), self.projection)
        stream = stream + self.attention(normalise(stream, self.attention_norm, self.eps), sequences, aux)
        stream = stream + self.mlp(normalise(stream, self.mlp_norm, self.eps), sequences, aux)
        return normalise(stream, self.norm, self.eps), aux
