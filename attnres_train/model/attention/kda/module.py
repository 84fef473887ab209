"""Kimi Delta Attention: linear attention by the delta rule, with a decay for each channel.

Shapes: S positions, B sequences, N heads, D head width.
"""

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from attnres_parallel.ops.ulysses import Ulysses
from attnres_parallel.runtime.collectives import all_gather_sequence
from attnres_parallel.runtime.fusion import fusable
from attnres_train.kernels.delta_rule import choose_delta_rule
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.builder import Builder
from attnres_train.model.decoding import Decoding, Span
from attnres_train.model.spec import SublayerSpec
from attnres_train.model.sublayer import Sequences, Sublayer

_NO_DECAY = -1e30  # its softplus is zero, and so is its sigmoid at any rate


class KDA(Sublayer):
    """Short convolutions, the gated delta rule, and a gated norm of its output."""

    qkv: Tensor
    down: Tensor
    decay_up: Tensor
    beta: Tensor
    convolution: Tensor
    decay_bias: Tensor
    log_rate: Tensor
    gate: Tensor
    out_norm: Tensor
    out: Tensor

    def __init__(self, name: str, spec: SublayerSpec, build: Builder) -> None:
        super().__init__(name, spec, build)
        self.kernels = choose_delta_rule(build.groups.device, build.store.dtype, self.options.decay_lower_bound)
        self.heads = Ulysses(self.groups.cp, self.config.heads // self.groups.tp.size(), self.linear.collectives)

    def start_decoding(self, sequences: int) -> Decoding:
        return KDACache(self, sequences)

    def forward(self, hidden_states: Tensor, sequences: Sequences, aux: AuxOutputs) -> Tensor:
        inputs, gate_input = self.project(hidden_states, sequences.batch)
        if (heads := self.heads).ranks > 1:
            q, k, v, decay, beta = inputs
            q, k, decay, beta = map(heads.for_every_lane, (q, k, decay, beta))
            inputs = heads.join_sequence([q, k, heads.split_columns(v), decay, beta])
        mixed = self._mix(*(part.transpose(0, 1) for part in inputs), sequences=sequences).transpose(0, 1)
        if heads.ranks > 1:
            mixed = heads.join_columns(heads.split_sequence(mixed))
        return self.output(mixed, gate_input)

    def project(self, hidden_states: Tensor, sequences: int) -> tuple[list[Tensor], Tensor]:
        """Queries, keys, values and raw decays [S, B, N, D] and raw betas [S, B, N, 1]; and the gate's input."""
        tensor = self.groups.tp
        shape = (-1, sequences, self.config.heads // tensor.size(), self.config.head_dim)
        projected = self.linear(hidden_states, self.qkv, gather_over=tensor).chunk(3, dim=1)
        narrowed = self.linear(hidden_states, self.down)
        decay_latent, gate_input = (
            (narrowed, hidden_states) if self.options.full_rank_gate else narrowed.chunk(2, dim=1)
        )
        decay = self.linear(decay_latent, self.decay_up, gather_over=tensor)
        beta = all_gather_sequence(self.linear(hidden_states, self.beta), tensor).chunk(tensor.size(), dim=1)[
            tensor.rank()
        ]
        return [*(part.view(shape) for part in (*projected, decay)), beta.reshape(*shape[:3], 1)], gate_input

    def output(self, mixed: Tensor, gate_input: Tensor) -> Tensor:
        """[S, B, N, D] -> this rank's rows."""
        tensor = self.groups.tp
        gate = self.linear(gate_input, self.gate, gather_over=tensor).view(mixed.shape)
        gated = _gated_norm(mixed, gate, self.out_norm, self.config.norm_eps)
        return self.linear.scattered(gated.flatten(2).flatten(0, 1), self.out, tensor)

    def _mix(self, *inputs: Tensor, sequences: Sequences) -> Tensor:
        """Takes what `project` gives, as [B, S, N, D]."""
        *qkv, decay, beta = inputs
        *weights, for_values = map(self._own, self.convolution.chunk(3))
        by_lane = for_values.unflatten(0, (-1, self.heads.lanes, qkv[2].shape[3]))
        q, k, v = (
            self.kernels.convolve(part.flatten(2), weight, sequences.documents).view(part.shape)
            for part, weight in zip(qkv, [*weights, by_lane[:, self.heads.lane].flatten(0, 1)], strict=True)
        )
        rate, bias = self._own(self.log_rate).float(), self._own(self.decay_bias).float()
        return self.kernels.scan(q, k, v, decay, beta.squeeze(-1).float().sigmoid(), rate, bias, sequences.documents)

    def _own(self, by_head: Tensor) -> Tensor:
        """The part for the heads that context parallelism gives this rank."""
        return by_head.chunk(self.heads.head_groups)[self.heads.head_group]


@fusable()
def _gated_norm(mixed: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Tensor:
    return rms_norm(mixed, mixed.shape[-1:], gain, eps) * gate.sigmoid()


class KDACache(Decoding):
    """The delta rule's state and the convolution's last inputs, whose sizes do not depend on the length."""

    def __init__(self, module: KDA, sequences: int) -> None:
        self.module = module
        width = module.config.head_dim
        channels, taps = module.convolution.shape
        self.state = module.out.new_zeros(sequences, len(module.log_rate), width, width, dtype=torch.float32)
        self.tail = module.out.new_zeros(sequences, taps - 1, channels)  # the convolution's last inputs
        self._gate = module.log_rate.float(), module.decay_bias.float()

    def __call__(self, hidden_states: Tensor, span: Span) -> Tensor:
        module = self.module
        kept = self.tail.shape[1]
        inputs, gate_input = module.project(hidden_states, 1)
        *qkv, decay, beta = (span.fold(part).transpose(0, 1) for part in inputs)
        window = torch.cat([self.tail, torch.cat(qkv, dim=2).flatten(2)], dim=1)  # [B, kept + S, C]
        beta = beta.squeeze(-1).float().sigmoid()
        if span.filled is None:
            convolved = silu((window.float() * module.convolution.T).sum(1, keepdim=True)).to(window.dtype)
            scan = module.kernels.step
            tail = window[:, 1:]
        else:
            convolved = module.kernels.convolve(window, module.convolution, None)[:, kept:]
            # Padding neither decays the state nor writes to it, and the tail ends before it.
            filled = span.filled.view(-1, 1, 1)
            is_padding = torch.arange(beta.shape[1], device=hidden_states.device).unsqueeze(1) >= filled
            decay = decay.masked_fill(is_padding.unsqueeze(-1), _NO_DECAY)
            beta = beta.masked_fill(is_padding, 0.0)
            last = filled + torch.arange(kept, device=hidden_states.device).unsqueeze(1)
            scan = module.kernels.resume
            tail = window.gather(1, last.expand_as(self.tail))
        q, k, v = convolved.unflatten(2, (3, *decay.shape[2:])).unbind(2)
        mixed, state = scan(self.state, q, k, v, decay, beta, *self._gate)
        self.state.copy_(state)
        self.tail.copy_(tail)
        return module.output(span.unfold(mixed.transpose(0, 1)), gate_input)
