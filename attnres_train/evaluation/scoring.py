"""How likely the model finds given endings of a text."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from attnres_train.inference.decoder import Decoder
from attnres_train.inference.generation import Generator
from attnres_train.inference.model import DivergedError

_LOGITS_AT_A_TIME = 2**27


class Question(NamedTuple):
    """Each ending is what should follow the last of the tokens, one for one. One-token choices thus share a pass."""

    tokens: tuple[int, ...]
    endings: list[list[int]]


def score(generator: Generator, questions: Sequence[Question]) -> list[tuple[float, bool]]:
    """For each ending in turn: its log-probability, and whether greedy decoding would produce it."""
    model = generator.model
    triples = [
        (position, sequence, target)
        for sequence, (tokens, endings) in enumerate(questions)
        for ending in endings
        for position, target in enumerate(ending, len(tokens) - len(ending))
    ]
    positions, sequences, targets = torch.tensor(triples).unbind(1)
    decoder = Decoder(model, [question.tokens for question in questions])
    hidden = decoder.read_prompts(generator.chunk, positions, sequences)

    rows = max(1, _LOGITS_AT_A_TIME // model.config.model.vocab_size)
    scores = []
    for part, wanted in zip(hidden.split(rows), targets.to(hidden.device).split(rows), strict=True):
        logits = model.logits(part)  # the softmax is training's, with the vocabulary's padding
        is_greedy = logits[:, : generator.tokenizer.vocab_size].argmax(-1) == wanted
        scores.append(torch.stack([logits.log_softmax(-1).gather(1, wanted.unsqueeze(1)).squeeze(1), is_greedy], 1))
    by_token = torch.cat(scores).cpu().double()
    if not by_token.isfinite().all():
        raise DivergedError
    by_ending = by_token.split([len(ending) for question in questions for ending in question.endings])
    return [(float(scores[:, 0].sum()), bool(scores[:, 1].all())) for scores in by_ending]
