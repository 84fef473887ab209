"""One batch of sequences on its way through the model: prefill in chunks, then a token at a time.

Only the caches outlive a pass. The blocks of depth belong to one pass's tokens, and each tensor-parallel rank holds
those of its own rows. Shapes: S positions, B sequences, H hidden, V vocabulary.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attnres_parallel.collectives import gather_rows
from attnres_parallel.graphs import GraphPool, Replay
from attnres_train.inference.caches import cache_for
from attnres_train.inference.experts import run_experts
from attnres_train.inference.model import Model
from attnres_train.inference.span import Span
from attnres_train.model.moe import MoE
from attnres_train.model.sublayer import Notes, Sequences

SLOTS_AT_A_TIME = 512  # a step reads every slot, used or not, and each growth costs a new CUDA graph


class Decoder:
    """The ranks of a tensor-parallel group make the same calls, and get the same results."""

    def __init__(self, model: Model, prompts: Sequence[Sequence[int]]) -> None:
        """No prompt is empty."""
        self.model, device = model, model.groups.device
        self._prompts = pad_sequence([torch.tensor(prompt) for prompt in prompts])  # [S, B], on the host
        self._lengths = torch.tensor([len(prompt) for prompt in prompts])
        self.caches = {int(name): cache_for(module, len(prompts)) for name, module in model.stage.sublayers.items()}
        self._longest, self._slots = len(self._prompts), 0
        self._make_room()
        # What a step reads.
        self._positions = self._lengths.to(device, copy=True).unsqueeze(0)
        self._tokens = torch.zeros_like(self._positions)

    def prefill(self, chunk: int) -> Tensor:
        """The logits [B, V] of the token after each prompt."""
        return self.model.logits(self.read_prompts(chunk, self._lengths - 1, torch.arange(len(self._lengths))))

    def read_prompts(self, chunk: int, positions: Tensor, sequences: Tensor) -> Tensor:
        """Fills the caches, `chunk` tokens at a time. Returns the head's input [pairs, H] at the given pairs."""
        model, batch = self.model, len(self._lengths)
        device, stride = model.groups.device, max(1, chunk // batch)
        wanted = torch.empty(len(positions), model.config.model.hidden, dtype=model.dtype, device=device)
        for first in range(0, len(self._prompts), stride):
            tokens = self._prompts[first : first + stride].to(device)
            places = torch.arange(first, first + len(tokens), device=device).unsqueeze(1).repeat(1, batch)
            filled = (self._lengths - first).clamp(0, len(tokens)).to(device)
            hidden = self._pass(tokens, Span(places, model.groups.tensor.size(), first, filled))
            (here,) = torch.where((first <= positions) & (positions < first + stride))
            if len(here):
                rows = (positions[here] - first) * batch + sequences[here]
                wanted[here.to(device)] = gather_rows(hidden, model.groups.tensor)[rows.to(device)]
            del hidden
        return wanted

    def step(self, tokens: Tensor) -> Tensor:
        """Appends a token [B] to each sequence. The next step may overwrite the logits [B, V] that this returns."""
        self._longest += 1
        self._make_room()
        self._tokens.copy_(tokens)
        return self._replay(self._step)

    def _step(self) -> Tensor:
        group = self.model.groups.tensor
        hidden = gather_rows(self._pass(self._tokens, Span(self._positions, group.size())), group)
        self._positions += 1
        return self.model.logits(hidden[: len(self._lengths)])

    @torch.no_grad()
    def _pass(self, tokens: Tensor, span: Span) -> Tensor:
        """[S, B] -> this rank's rows of the head's input."""
        stage = self.model.stage
        assert stage.embedding

        def run(sublayer: int, rows: Tensor) -> Tensor:
            if cache := self.caches[sublayer]:
                return cache(rows, span)
            module = stage.sublayers[str(sublayer)]
            if isinstance(module, MoE):
                return run_experts(module, rows, is_step=span.first is None)
            output: Tensor = module(rows, Sequences(1), Notes())
            return output

        state = stage.scheme.start(stage.embedding(span.unfold(tokens).T))
        for segment in stage.segments:
            state = stage.scheme.advance(state, segment, run)
        return stage.scheme.finish(state)

    def _make_room(self) -> None:
        if self._longest > self._slots:
            self._replay: Replay[Tensor] = Replay(graph_pool(self.model.groups.device))
            self._slots = self._longest + SLOTS_AT_A_TIME - self._longest % SLOTS_AT_A_TIME
            for cache in filter(None, self.caches.values()):
                cache.grow(self._slots)


def graph_pool(device: torch.device) -> GraphPool | None:
    """A CPU has no graphs, and simply takes the step."""
    return GraphPool(device) if device.type == "cuda" else None
