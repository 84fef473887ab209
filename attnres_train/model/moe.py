"""The mixture of experts. Expert parallelism deals out the routed ones; tensor parallelism splits none."""

from torch import Tensor, nn

from attnres_parallel.dispatch import Sorting, dispatch
from attnres_parallel.fusion import fusable
from attnres_train.model.builder import Builder
from attnres_train.model.mlp import MLP, swiglu
from attnres_train.model.recompute import recomputed
from attnres_train.model.router import Router
from attnres_train.model.sublayer import Notes, Sequences


class MoE(nn.Module):
    def __init__(self, name: str, build: Builder) -> None:
        super().__init__()
        config, hidden = build.model.moe, build.model.hidden
        self.group, self.linear = build.groups.expert, build.backend.linear
        self.recompute = build.recompute == "selective"
        self.router = Router(f"{name}.router", build)

        count, width = config.experts // self.group.size(), config.expert_hidden
        local = [f"{name}.experts.{self.group.rank() * count + i}" for i in range(count)]
        self.gate_up = build.matrices(
            {f"{expert}.{part}": (width, hidden) for expert in local for part in ("gate", "up")},
            experts=count,
        )
        self.down = build.matrices({f"{expert}.down": (hidden, width) for expert in local}, experts=count)
        shared_width = config.shared_experts * width
        self.shared = MLP(f"{name}.shared", shared_width, build, split=False) if shared_width else None

    def forward(self, rows: Tensor, sequences: Sequences, notes: Notes) -> Tensor:
        routing = notes.routings[self.router] = self.router(rows, sequences.batch)
        experts = recomputed(self.local_experts, self.recompute)
        routed = dispatch(rows, routing.choices, routing.weights, routing.counts, experts, self.group)
        return routed + self.shared(rows, sequences, notes) if self.shared else routed

    def local_experts(self, rows: Tensor, weights: Tensor, by_expert: Sorting, ends: Tensor) -> Tensor:
        gate_up = self.linear.grouped(by_expert.spread(rows), self.gate_up, ends)
        # Weighing here, at the narrow point, spares saving each expert's wide output for the backward pass.
        weighed = _weighed_swiglu(gate_up, by_expert.sort(weights))
        return by_expert.collect(self.linear.grouped(weighed, self.down, ends))


@fusable(varying_rows=True)
def _weighed_swiglu(gate_up: Tensor, weights: Tensor) -> Tensor:
    return swiglu(gate_up) * weights
