"""Continues a batch of prompts, and turns the tokens into text as they come."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch.distributed as dist

from attnres_train.data.tokenizer import REPLACEMENT, Tokenizer
from attnres_train.inference.decoder import Decoder
from attnres_train.inference.model import DivergedError, Model
from attnres_train.inference.sampling import Sampling


@dataclass(frozen=True)
class Request:
    """A prompt, and how to continue it."""

    prompt: list[int]  # an empty one begins a new document
    max_tokens: int
    number: int  # with the seed it decides the random draws, whatever the batch and the layout
    sampling: Sampling
    stops: tuple[str, ...] = ()  # texts that end the continuation once it contains one


@dataclass
class Continuation:
    """What has been generated for one request so far."""

    ids: list[int] = field(default_factory=list)
    text: str = ""  # it only ever grows, and by whole characters
    ending: str | None = None  # "end_of_document", "max_tokens" or "stop"


class Transcript:
    """Writes a request's continuation, token by token."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.continuation = Continuation()
        self._request = request
        self._tokenizer = tokenizer
        # A token's text can depend on what precedes it, so the last ids that gave text are decoded again.
        self._context = request.prompt
        self._held = list[int]()

    def add(self, token: int) -> None:
        tokens_so_far = self.continuation
        decode = self._tokenizer.decode
        if tokens_so_far.ending:
            return
        if token == self._tokenizer.eod_id or token in self._tokenizer.end_ids:
            tokens_so_far.ending = "end_of_document"
        else:
            tokens_so_far.ids.append(token)
            self._held.append(token)
            tokens_so_far.ending = "max_tokens" if len(tokens_so_far.ids) == self._request.max_tokens else None
        piece = decode(self._context + self._held)[len(decode(self._context)) :]
        if tokens_so_far.ending or (piece and not piece.endswith(REPLACEMENT)):  # or the rest of a character may follow
            tokens_so_far.text += piece
            self._context = self._held
            self._held = []
            if any(stop in tokens_so_far.text[-len(piece) - len(stop) :] for stop in self._request.stops):
                tokens_so_far.ending = "stop"


@dataclass(frozen=True)
class Generator:
    """Generates text with a model and its tokenizer. `chunk` is the prompt tokens of one pass."""

    model: Model
    tokenizer: Tokenizer
    chunk: int

    def stream(self, requests: Sequence[Request]) -> Iterator[list[Continuation]]:
        """Yields the continuations after every token. The requests have one `sampling`."""
        tokenizer = self.tokenizer
        group = self.model.groups.tp
        (sampling,) = {request.sampling for request in requests}
        draws = [random.Random(f"{sampling.seed}/{request.number}") for request in requests]
        transcripts = [Transcript(request, tokenizer) for request in requests]
        continuations = [transcript.continuation for transcript in transcripts]
        decoder = Decoder(self.model, [request.prompt or [tokenizer.eod_id] for request in requests])
        logits = decoder.prefill(self.chunk)
        while True:
            logits = logits[:, : tokenizer.vocab_size]  # the model's other ids are padding
            tokens = sampling.choose(logits, [generator.random() for generator in draws]).where(
                logits.isfinite().all(-1), -1
            )
            if group.size() > 1:  # a GPU's cumulative sum is not reproducible, and the ranks must not part ways
                dist.broadcast(tokens, group=group, group_src=0)
            for transcript, token in zip(transcripts, tokens.tolist(), strict=True):
                if token < 0:
                    raise DivergedError
                transcript.add(token)
            yield continuations
            if all(continuation.ending for continuation in continuations):
                return
            logits = decoder.step(tokens)

    def complete(self, requests: Sequence[Request]) -> list[Continuation]:
        return list(self.stream(requests))[-1]
