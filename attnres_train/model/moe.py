"""The mixture of experts. Expert parallelism deals out the routed ones; tensor parallelism splits none."""

from torch import Tensor, nn

from attnres_parallel.dispatch import make_dispatcher
from attnres_parallel.fusion import fusable
from attnres_parallel.sorting import Sorting
from attnres_train.model.builder import Builder
from attnres_train.model.mlp import MLP, swiglu
from attnres_train.model.recompute import recomputed
from attnres_train.model.router import Router
from attnres_train.model.sublayer import Notes, Sequences


class MoE(nn.Module):
    """A router, this rank's routed experts, and the shared expert if there is one."""

    def __init__(self, name: str, build: Builder) -> None:
        super().__init__()
        config, hidden = build.model.moe, build.model.hidden
        self.group, self.linear = build.groups.expert, build.backend.linear
        self.dispatch = make_dispatcher(build.groups, self.linear.exchanges)
        self.recompute = build.recompute == "selective"
        self.is_fused = "fused_experts" in build.fast_paths
        # Where the shared expert is replicated and shaped like the others, it is simply one that all tokens choose.
        stacks_shared = self.is_fused and self.group.size() == 1 and config.shared_experts == 1
        self.router = Router(f"{name}.router", build, chooses_shared=stacks_shared)

        count, width = config.experts // self.group.size(), config.expert_hidden
        local = [f"{name}.experts.{self.group.rank() * count + i}" for i in range(count)]
        local += [f"{name}.shared"] * stacks_shared
        self.gate_up = build.matrices(
            {f"{expert}.{part}": (width, hidden) for expert in local for part in ("gate", "up")},
            experts=len(local),
        )
        self.down = build.matrices({f"{expert}.down": (hidden, width) for expert in local}, experts=len(local))
        shared_width = 0 if stacks_shared else config.shared_experts * width
        self.shared = MLP(f"{name}.shared", shared_width, build, split=False) if shared_width else None

    def forward(self, rows: Tensor, sequences: Sequences, notes: Notes) -> Tensor:
        routing = notes.routings[self.router] = self.router(rows, sequences.batch)

        def shared() -> Tensor | None:
            return self.shared(rows, sequences, notes) if self.shared else None

        return self.dispatch(rows, routing.choices, routing.weights, routing.counts, self.local_experts, shared)

    def local_experts(
        self, rows: Tensor, weights: Tensor, by_expert: Sorting, ends: Tensor, addend: Tensor | None = None
    ) -> Tensor:
        """Each row's weighted sum over its experts on this rank."""
        if self.is_fused:
            from attnres_train.model.fused_experts import FusedExperts  # it needs Triton

            output: Tensor = FusedExperts.apply(
                rows, weights, addend, self.gate_up, self.down, by_expert, ends, self.linear.queue, self.recompute
            )
            return output
        outputs = recomputed(self._sorted_outputs, self.recompute)(rows, weights, by_expert, ends)
        return by_expert.collect(outputs, addend)

    def _sorted_outputs(self, rows: Tensor, weights: Tensor, by_expert: Sorting, ends: Tensor) -> Tensor:
        gate_up = self.linear.grouped(by_expert.spread(rows), self.gate_up, ends)
        # Weighing here, at the narrow point, spares saving each expert's wide output for the backward pass.
        weighed = _weighed_swiglu(gate_up, by_expert.sort(weights))
        return self.linear.grouped(weighed, self.down, ends)


@fusable(varying_rows=True)
def _weighed_swiglu(gate_up: Tensor, weights: Tensor) -> Tensor:
    return swiglu(gate_up) * weights
