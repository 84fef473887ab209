"""One batch of sequences on its way through the model: prefill in chunks, then a token at a time.

Only the KV caches outlive a pass. The blocks of depth belong to one pass's tokens, and each tensor-parallel rank holds
those of its own rows. Shapes: S positions, B sequences, H hidden, V vocabulary.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnres_parallel.pipeline.state import DepthState
from attnres_parallel.runtime.collectives import all_gather_sequence
from attnres_parallel.runtime.graphs import GraphPool, Replay
from attnres_train.inference.model import Model
from attnres_train.model.decoding import Span

SLOTS_AT_A_TIME = 512  # a step reads every slot, used or not, and each growth costs a new CUDA graph


class Decoder:
    """Holds a batch's KV caches. The ranks of a tensor-parallel group make the same calls, and get the same results."""

    def __init__(self, model: Model, prompts: Sequence[Sequence[int]]) -> None:
        """No prompt is empty."""
        self.model = model
        device = model.groups.device
        self._prompts = pad_sequence([torch.tensor(prompt) for prompt in prompts])  # [S, B], on the host
        self._lengths = torch.tensor([len(prompt) for prompt in prompts])
        self.caches = [model.stage.sublayer(i).start_decoding(len(prompts)) for i in range(len(model.stage.sublayers))]
        self._longest = len(self._prompts)
        self._slots = 0
        self._make_room()
        # What a step reads.
        self._positions = self._lengths.to(device, copy=True).unsqueeze(0)
        self._tokens = torch.zeros_like(self._positions)

    def prefill(self, chunk: int) -> Tensor:
        """The logits [B, V] of the token after each prompt."""
        return self.model.logits(self.read_prompts(chunk, self._lengths - 1, torch.arange(len(self._lengths))))

    def read_prompts(self, chunk: int, positions: Tensor, sequences: Tensor) -> Tensor:
        """Fills the caches, `chunk` tokens at a time. Returns the head's input [pairs, H] at the given pairs."""
        model = self.model
        batch = len(self._lengths)
        device = model.groups.device
        stride = max(1, chunk // batch)
        wanted = torch.empty(len(positions), model.config.model.hidden, dtype=model.dtype, device=device)
        for first in range(0, len(self._prompts), stride):
            tokens = self._prompts[first : first + stride].to(device)
            places = torch.arange(first, first + len(tokens), device=device).unsqueeze(1).repeat(1, batch)
            filled = (self._lengths - first).clamp(0, len(tokens)).to(device)
            hidden = self._pass(tokens, Span(places, model.groups.tp.size(), first, filled))
            (here,) = torch.where((first <= positions) & (positions < first + stride))
            if len(here):
                rows = (positions[here] - first) * batch + sequences[here]
                wanted[here.to(device)] = all_gather_sequence(hidden, model.groups.tp)[rows.to(device)]
            del hidden
            model.groups.report_progress()
        return wanted

    def step(self, tokens: Tensor) -> Tensor:
        """Appends a token [B] to each sequence. The next step may overwrite the logits [B, V] that this returns."""
        self.model.groups.report_progress()
        self._longest += 1
        self._make_room()
        self._tokens.copy_(tokens)
        return self._replay(self._step)

    def _step(self) -> Tensor:
        group = self.model.groups.tp
        hidden = all_gather_sequence(self._pass(self._tokens, Span(self._positions, group.size())), group)
        self._positions += 1
        return self.model.logits(hidden[: len(self._lengths)])

    @torch.no_grad()
    def _pass(self, tokens: Tensor, span: Span) -> Tensor:
        """[S, B] -> this rank's rows of the head's input."""
        stage = self.model.stage
        advance = partial(stage.scheme.advance, run=lambda sublayer, inputs: self.caches[sublayer](inputs, span))
        return stage.scheme.finish(stage.run(DepthState(), span.unfold(tokens).T, advance))

    def _make_room(self) -> None:
        if self._longest > self._slots:
            self._replay: Replay[Tensor] = Replay(graph_pool(self.model.groups.device))
            self._slots = self._longest + SLOTS_AT_A_TIME - self._longest % SLOTS_AT_A_TIME
            for cache in self.caches:
                cache.grow(self._slots)


def graph_pool(device: torch.device) -> GraphPool | None:
    """A CPU has no graphs, and simply takes the step."""
    return GraphPool(device) if device.type == "cuda" else None
