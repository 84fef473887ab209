"""The mixture of experts. Expert parallelism deals out the routed ones; tensor parallelism splits none."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import rms_norm

from attnres_parallel.ops.permutation import Permutation
from attnres_parallel.ops.token_dispatcher import make_dispatcher
from attnres_parallel.params.sharding import Shard
from attnres_parallel.runtime.fusion import fusable
from attnres_train.model.activation_checkpointing import recomputed
from attnres_train.model.architecture import SiTU
from attnres_train.model.aux_outputs import AuxOutputs
from attnres_train.model.builder import Builder
from attnres_train.model.decoding import Decoding
from attnres_train.model.mlp.module import MLP, glu
from attnres_train.model.moe.balancing import LoadBalancer
from attnres_train.model.moe.decoding import MoEDecoding
from attnres_train.model.moe.quantile import QuantileBalancer
from attnres_train.model.moe.router import Router
from attnres_train.model.shapes import ParameterSpec
from attnres_train.model.spec import SublayerSpec
from attnres_train.model.sublayer import Sequences, Sublayer


class SharedExpert(MLP):
    """An MLP that each rank runs whole, on its own tokens."""

    def __init__(self, name: str, spec: SublayerSpec, build: Builder) -> None:
        super().__init__(name, spec, build)
        self.group = None

    def declare(self, parameters: dict[str, ParameterSpec], build: Builder) -> None:
        super().declare({name: parameters[f"shared_{name}"] for name in ("gate_up", "down")}, build)


class MoE(Sublayer):
    """A router, this rank's routed experts, and the shared expert if there is one.

    In LatentMoE the routed experts work on a narrower projection of the rows, and only that travels between ranks.
    """

    latent_down: Tensor
    latent_norm: Tensor
    latent_up: Tensor

    def __init__(self, name: str, spec: SublayerSpec, build: Builder) -> None:
        super().__init__(name, spec, build)
        self.update_hook = QuantileBalancer if self.options.balancing == "quantile" else LoadBalancer
        self.group = build.groups.ep
        self.dispatch = make_dispatcher(build.groups, self.linear.collectives)
        self.recompute = build.recompute == "selective"
        self.is_fused = "fused_experts" in build.fast_paths
        has_shared = self.options.shared_experts and not self.router.chooses_shared
        self.shared = SharedExpert(name, spec, build) if has_shared else None

    def declare(self, parameters: dict[str, ParameterSpec], build: Builder) -> None:
        moe, group = self.options, self.groups.ep
        # Where the shared expert is replicated and shaped like the others, it is simply one that all tokens choose.
        is_alike = moe.shared_experts == 1 and not moe.latent_dim
        stacks_shared = "fused_experts" in build.fast_paths and group.size() == 1 and is_alike
        self.router = Router(self.name, parameters["router"], moe, build, chooses_shared=stacks_shared)
        count = moe.experts // group.size()
        local = [f"{self.name}.experts.{group.rank() * count + i}" for i in range(count)]
        local += [f"{self.name}.shared"] * stacks_shared
        self.gate_up = build.parameter(local, parameters["gate_up"])
        self.down = build.parameter(local, parameters["down"])
        super().declare({name: parameters[name] for name in parameters if name.startswith("latent_")}, build)

    def start_decoding(self, sequences: int) -> Decoding:
        return MoEDecoding(self)

    def buffer_shards(self) -> list[Shard]:
        bias = self.router.bias
        return [Shard(f"buffer/{self.name}.router_bias", tuple(bias.shape), (0,), bias)]

    def forward(self, hidden_states: Tensor, sequences: Sequences, aux: AuxOutputs) -> Tensor:
        routing = aux.reports[self] = self.router(hidden_states, sequences.batch)

        def shared() -> Tensor | None:
            return self.shared(hidden_states, sequences, aux) if self.shared else None

        def routed(rows: Tensor, beside: Callable[[], Tensor | None]) -> Tensor:
            return self.dispatch(rows, routing.choices, routing.weights, routing.counts, self.local_experts, beside)

        if not self.options.latent_dim:
            return routed(hidden_states, shared)
        # The shared expert still runs while the rows travel, but its output is too wide for the dispatcher to add.
        addends: list[Tensor | None] = []
        output = self.from_latent(routed(self.to_latent(hidden_states), lambda: addends.append(shared())))
        return output if addends[0] is None else output + addends[0]

    def to_latent(self, hidden_states: Tensor) -> Tensor:
        """Returns the routed experts' input."""
        return self.linear(hidden_states, self.latent_down) if self.options.latent_dim else hidden_states

    def from_latent(self, routed: Tensor) -> Tensor:
        """Takes the sum of the routed experts' outputs back to the model's width."""
        if not self.options.latent_dim:
            return routed
        if self.options.latent_norm:
            routed = rms_norm(routed, self.latent_norm.shape, self.latent_norm, self.config.norm_eps)
        return self.linear(routed, self.latent_up)

    def local_experts(
        self, hidden_states: Tensor, weights: Tensor, by_expert: Permutation, ends: Tensor, addend: Tensor | None = None
    ) -> Tensor:
        """Returns each row's weighted sum over its experts on this rank."""
        if self.is_fused:
            from attnres_train.model.moe.fused_experts import FusedExperts  # it needs Triton

            return FusedExperts.apply(
                hidden_states,
                weights,
                addend,
                self.gate_up,
                self.down,
                by_expert,
                ends,
                self.linear.queue,
                self.recompute,
            )
        outputs = recomputed(self._sorted_outputs, self.recompute)(hidden_states, weights, by_expert, ends)
        return by_expert.unpermute(outputs, addend)

    def _sorted_outputs(self, hidden_states: Tensor, weights: Tensor, by_expert: Permutation, ends: Tensor) -> Tensor:
        gate_up = self.linear.grouped(by_expert.permute(hidden_states), self.gate_up, ends)
        # Weighing here, at the narrow point, spares saving each expert's wide output for the backward pass.
        weighed = _weighed_glu(gate_up, by_expert.sort(weights), self.config.situ)
        return self.linear.grouped(weighed, self.down, ends)


@fusable(varying_rows=True)
def _weighed_glu(gate_up: Tensor, weights: Tensor, situ: SiTU | None) -> Tensor:
    return glu(gate_up, situ) * weights
