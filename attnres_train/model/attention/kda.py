"""Kimi Delta Attention: linear attention by the delta rule, with a decay for each channel.

Shapes: S positions, B sequences, N heads, D head width.
"""

import math

from torch import Tensor, nn
from torch.nn.functional import rms_norm

from attnres_parallel.collectives import gather_rows
from attnres_parallel.context import HeadExchange
from attnres_parallel.fusion import fusable
from attnres_parallel.roles import Role
from attnres_train.kernels.delta_rule import choose_delta_rule
from attnres_train.model.builder import Builder
from attnres_train.model.draws import uniform
from attnres_train.model.sublayer import Notes, Sequences


class KDA(nn.Module):
    def __init__(self, name: str, build: Builder) -> None:
        super().__init__()
        self.config, self.groups, self.linear = build.model, build.groups, build.backend.linear
        self.kernels = choose_delta_rule(build.groups.device, build.store.dtype)
        hidden, heads, width = self.config.hidden, self.config.heads, self.config.head_dim
        self.heads = HeadExchange(self.groups.context, heads // self.groups.tensor.size(), self.linear.exchanges)
        channels = heads * width
        self.qkv = build.matrices({f"{name}.{part}": (channels, hidden) for part in "qkv"}, split_axis=0)
        convolutions = {f"{name}.{part}_conv": (channels, self.config.kda.conv_size) for part in "qkv"}
        self.convolution = build.matrices(convolutions, split_axis=0, role=Role.SMALL)
        self.beta = build.matrices({f"{name}.beta": (heads, hidden)})
        # The decay and the output's gate each pass through a bottleneck of one head's width.
        self.down = build.matrices({f"{name}.{part}_down": (width, hidden) for part in ("decay", "gate")})
        self.decay_up = build.matrices({f"{name}.decay_up": (channels, width)}, split_axis=0)
        self.gate_up = build.matrices({f"{name}.gate_up": (channels, width)}, split_axis=0)
        self.decay_bias = build.tensor(f"{name}.decay_bias", (channels,), Role.SMALL, _draw_bias, split_axis=0)
        self.log_rate = build.tensor(f"{name}.decay_log_rate", (heads,), Role.SMALL, _draw_log_rate, split_axis=0)
        self.out_norm = build.gain(f"{name}.out_norm", width)
        self.out = build.matrices({f"{name}.out": (hidden, channels)}, split_axis=1)

    def forward(self, rows: Tensor, sequences: Sequences, notes: Notes) -> Tensor:
        inputs, gate_latent = self.project(rows, sequences.batch)
        if (heads := self.heads).ranks > 1:
            q, k, v, decay, beta = inputs
            q, k, decay, beta = map(heads.for_every_lane, (q, k, decay, beta))
            inputs = heads.join_sequence([q, k, heads.split_columns(v), decay, beta])
        mixed = self._mix(*(part.transpose(0, 1) for part in inputs), sequences=sequences).transpose(0, 1)
        if heads.ranks > 1:
            mixed = heads.join_columns(heads.split_sequence(mixed))
        return self.output(mixed, gate_latent)

    def project(self, rows: Tensor, sequences: int) -> tuple[list[Tensor], Tensor]:
        """Queries, keys, values and raw decays [S, B, N, D] and raw betas [S, B, N, 1]; and the gate's latent."""
        tensor = self.groups.tensor
        shape = (-1, sequences, self.config.heads // tensor.size(), self.config.head_dim)
        projected = self.linear(rows, self.qkv, gather_over=tensor).chunk(3, dim=1)
        decay_latent, gate_latent = self.linear(rows, self.down).chunk(2, dim=1)
        decay = self.linear(decay_latent, self.decay_up, gather_over=tensor)
        beta = gather_rows(self.linear(rows, self.beta), tensor).chunk(tensor.size(), dim=1)[tensor.rank()]
        return [*(part.view(shape) for part in (*projected, decay)), beta.reshape(*shape[:3], 1)], gate_latent

    def output(self, mixed: Tensor, gate_latent: Tensor) -> Tensor:
        """[S, B, N, D] -> this rank's rows."""
        tensor = self.groups.tensor
        gate = self.linear(gate_latent, self.gate_up, gather_over=tensor).view(mixed.shape)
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


def _draw_log_rate(noise: Tensor) -> Tensor:
    return uniform(1, 16)(noise).log()


def _draw_bias(noise: Tensor) -> Tensor:
    """Its softplus is log-uniform between 0.001 and 0.1, as in Mamba."""
    return uniform(math.log(1e-3), math.log(1e-1))(noise).exp().expm1().log()
