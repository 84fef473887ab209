"""The layers that predict further tokens. Shapes: T tokens, H hidden, D depths, B sequences, S positions."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from attnres_train.model.activation_checkpointing import recomputed
from attnres_train.model.builder import Builder
from attnres_train.model.mtp.spec import PREFIX, predictor_parameters
from attnres_train.model.sublayer import AuxOutputs, Sequences
from attnres_train.model.vocabulary import Embedding
from attnres_train.residual.scheme import normalise


class Predictors(nn.Module):
    """All depths, on the last stage. They share the embedding with the first stage, and the head with the model."""

    def __init__(self, build: Builder) -> None:
        super().__init__()
        self.recompute = build.recompute == "full"
        self.embedding = Embedding(build)
        self.depths = nn.ModuleList(Predictor(f"{PREFIX}{number}", build) for number in range(build.model.mtp_layers))

    def forward(self, hidden_states: Tensor, tokens: Tensor, sequences: Sequences, aux: AuxOutputs) -> list[Tensor]:
        """The head's input [T, H], and the tokens ahead [B, D, S] -> each depth's input to the head."""
        batch, depths, _ = tokens.shape
        embedded = self.embedding(tokens.flatten(0, 1)).unflatten(0, (-1, batch, depths))
        outputs = []
        for depth, own in zip(self.depths, embedded.unbind(2), strict=True):
            run = recomputed(depth, self.recompute)
            hidden_states, reported = run(hidden_states, own.flatten(0, 1), sequences, aux.wants_logits)
            aux.update(reported)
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

    def __init__(self, name: str, build: Builder) -> None:
        super().__init__()
        self.eps = build.model.norm_eps
        self.linear = build.backend.linear
        for attribute, parameter in predictor_parameters(build.model).items():
            self.register_parameter(attribute, build.parameter([name], parameter))
        attention, mlp = build.model.last_layer
        self.attention = attention.module_class()(f"{name}.attention", attention, build)
        self.mlp = mlp.module_class()(f"{name}.mlp", mlp, build)

    def forward(
        self, hidden_states: Tensor, embedded: Tensor, sequences: Sequences, wants_logits: bool
    ) -> tuple[Tensor, AuxOutputs]:
        aux = AuxOutputs(wants_logits)
        halves = (
            normalise(embedded, self.embedding_norm, self.eps),
            normalise(hidden_states, self.hidden_norm, self.eps),
        )
        stream = self.linear(torch.cat(halves, 1), self.projection)
        stream = stream + self.attention(normalise(stream, self.attention_norm, self.eps), sequences, aux)
        stream = stream + self.mlp(normalise(stream, self.mlp_norm, self.eps), sequences, aux)
        return normalise(stream, self.norm, self.eps), aux


def ahead(rows: Tensor, depths: int, filler: int) -> Tensor:
    """[B, S] -> [B, 1 + D, S]: the rows as they are, and as they go on one, two and more positions later."""
    return pad(rows, (0, depths), value=filler).unfold(1, rows.shape[1], 1)
