"""Describes the mixture of experts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from attnres_parallel.roles import Role
from attnres_parallel.runtime.errors import require
from attnres_parallel.runtime.layout import ParallelConfig, expert_levels
from attnres_train.files.settings import Settings
from attnres_train.kernels.limits import GROUPED_ROW_ALIGNMENT
from attnres_train.model.architecture import require_multiple
from attnres_train.model.mlp.spec import glu_activations, glu_shapes, glu_tensors
from attnres_train.model.moe.config import QUANTILE_BINS, MoEConfig
from attnres_train.model.passes import Link, OpTracer, Passes, StartCollective, WaitCollective, overlapped_all_to_all
from attnres_train.model.shapes import Exported, Footprint, ParameterSpec, Shape, Workload, gain
from attnres_train.model.spec import SublayerSpec

if TYPE_CHECKING:
    from attnres_train.model.sublayer import Sublayer

_BALANCING = ("balancing", "bias_rate", "balance_weight")  # an export keeps them, for a run that goes on from it


class MoESpec(SublayerSpec):
    """Expert parallelism deals out the routed experts. Tensor parallelism splits none."""

    name = "moe"
    Options = MoEConfig
    options: MoEConfig
    export_module = "block_sparse_moe"

    @property
    def routed_width(self) -> int:
        """The width of the rows that travel to the routed experts."""
        return self.options.latent_dim or self.model.hidden

    def module_class(self) -> type[Sublayer]:
        from attnres_train.model.moe.module import MoE

        return MoE

    def parameters(self) -> dict[str, ParameterSpec]:
        moe = self.options
        hidden = self.model.hidden
        parameters = {"router": ParameterSpec({"router": (moe.experts, hidden)}, role=Role.TABLE)}
        if moe.latent_dim:
            parameters["latent_down"] = ParameterSpec({"latent_down": (moe.latent_dim, hidden)})
        routed = glu_shapes(self.routed_width, moe.expert_hidden)
        shared = glu_shapes(hidden, moe.shared_experts * moe.expert_hidden, "shared.")
        for name, shapes, shared_shapes in zip(("gate_up", "down"), routed, shared, strict=True):
            whole = ParameterSpec(shared_shapes, feeds="residual" if name == "down" else None)
            feeds = None if moe.latent_dim else whole.feeds
            parameters[name] = ParameterSpec(shapes, experts=moe.experts, top_k=moe.top_k, feeds=feeds)
            if moe.shared_experts:
                parameters[f"shared_{name}"] = whole
        if moe.latent_dim:
            if moe.latent_norm:
                parameters["latent_norm"] = gain("latent_norm", moe.latent_dim)
            parameters["latent_up"] = ParameterSpec({"latent_up": (hidden, moe.latent_dim)}, feeds="residual")
        return parameters

    def buffers(self) -> dict[str, Shape]:
        return {"router_bias": (self.options.experts,)}

    def hook_bytes(self) -> int:
        return 8 * self.options.experts * QUANTILE_BINS if self.options.balancing == "quantile" else 0

    def check(self) -> None:
        moe = self.options
        require(
            moe.top_k <= moe.experts,
            f"model.moe.top_k={moe.top_k} cannot exceed model.moe.experts={moe.experts}. Lower it.",
        )
        require_multiple("moe.experts", moe.experts, f"model.moe.groups={moe.groups}", moe.groups)
        size = moe.experts // moe.groups
        require(
            moe.top_groups <= moe.groups and moe.top_k <= moe.top_groups * size and (size > 1 or moe.groups == 1),
            f"model.moe.top_groups={moe.top_groups} of model.moe.groups={moe.groups}, with {size} expert(s) each, "
            f"cannot give a token model.moe.top_k={moe.top_k}. A group needs two experts or more. Change one of these.",
        )
        if moe.balancing == "quantile":
            require(
                moe.top_k < moe.experts,
                f"model.moe.balancing=quantile needs an expert that a token leaves out, but model.moe.top_k="
                f"{moe.top_k} takes all. Lower it, or set model.moe.balancing=sign.",
            )
            require(
                moe.top_groups == moe.groups,
                f"model.moe.balancing=quantile needs one cutoff for a token's experts, which model.moe.top_groups="
                f"{moe.top_groups} of {moe.groups} does not have. Set it to {moe.groups}, or model.moe.balancing=sign.",
            )
        reason = f"{GROUPED_ROW_ALIGNMENT}, for the experts' grouped products"
        require_multiple("hidden", self.model.hidden, reason, GROUPED_ROW_ALIGNMENT)
        for key, size in self.gemm_sides().items():
            require_multiple(key, size, reason, GROUPED_ROW_ALIGNMENT)

    def gemm_sides(self) -> dict[str, int]:
        return {f"moe.{key}": size for key in ("expert_hidden", "latent_dim") if (size := getattr(self.options, key))}

    def shrunk_options(self, parallel: ParallelConfig) -> MoEConfig:
        moe = self.options
        experts = min(moe.experts, math.lcm(8, 2 * parallel.ep))
        if experts < moe.experts:
            moe = replace(moe, groups=2 if moe.top_groups < moe.groups else 1, top_groups=1)
        top_k = min(moe.top_k, max(1, experts // 2))
        return replace(moe, experts=experts, top_k=top_k, expert_hidden=24, latent_dim=moe.latent_dim and 48)

    def copies_of_a_token(self, places: int) -> float:
        """How many of the places that share the experts have one of a token's, on average."""
        moe = self.options
        allowed = moe.top_groups / moe.groups if places % moe.groups == 0 else 1  # or a place spans groups
        experts = round(moe.experts * allowed)
        missed = math.comb(experts - moe.experts // places, moe.top_k) / math.comb(experts, moe.top_k)
        return places * allowed * (1 - missed)

    def outline(self, part: OpTracer) -> Iterator[Passes]:
        load = part.load
        yield part.linear("router")
        if self.options.latent_dim:
            yield part.linear("latent_down")
        shared = part.feed_forward("shared_gate_up", "shared_down") if self.options.shared_experts else Passes()
        levels = []
        reached = 1
        links: tuple[Link, Link] = ("nodes", "expert")
        for link, ranks in zip(links, expert_levels(load.ep, load.node_ranks), strict=True):
            reached *= ranks
            if ranks > 1:
                levels.append(
                    (link, self.copies_of_a_token(reached) * (1 - 1 / ranks) * load.tokens * self.routed_width)
                )
        for link, elements in levels:
            yield Passes((StartCollective(link, 0), WaitCollective(link, 0)))  # the sizes
            yield overlapped_all_to_all(link, elements, shared)
            shared = Passes()
        yield shared
        yield part.feed_forward("gate_up", "down")
        yield from (overlapped_all_to_all(link, elements) for link, elements in reversed(levels))
        if self.options.latent_dim:
            yield part.linear("latent_up")

    def activations(self, load: Workload) -> Footprint:
        """It assumes even routing. A rank whose experts are popular holds more."""
        moe = self.options
        hidden = self.model.hidden
        row = self.routed_width
        copies = moe.top_k * row
        width = moe.top_k * moe.expert_hidden
        is_fused = "fused_experts" in load.fast_paths
        sent = row * self.copies_of_a_token(load.ep) * (load.ep > 1)
        tensors = glu_tensors(self.model, load) + (not load.is_compiled)  # and the output before it is weighed
        inner = sent + 3 * width if is_fused else copies + tensors * width
        saved = inner if load.recompute != "selective" else sent
        deferred = 2 * (max(sent, row) if is_fused else copies) + 3 * width
        routing = (4 * moe.experts + 32 * moe.top_k) / load.element_bytes  # float32 scores, int64 indices
        shared = glu_activations(self.model, load, moe.shared_experts * moe.expert_hidden, hidden)
        scratch = inner - saved + copies + sent + 2 * width
        if moe.latent_dim:
            keeps_input = load.ep == 1 and (is_fused or load.recompute == "selective")
            saved += (1 + moe.latent_norm + keeps_input) * row  # the experts' sum, before and after its norm
            deferred += 2 * row + (0 if moe.shared_experts else 2 * hidden)
        return Footprint(saved + routing + shared.saved, deferred + shared.deferred, scratch)

    def export_names(self) -> dict[str, str | Exported]:
        matrices = {"w1": "gate", "w3": "up", "w2": "down"}
        latent = {"latent_down": "down_proj", "latent_norm": "norm", "latent_up": "up_proj"}
        return {
            "gate.weight": "router",
            "gate.e_score_correction_bias": Exported(("router_bias",), needs_float32=True),  # bf16 would lose its steps
            **{
                f"experts.{expert}.{theirs}.weight": f"experts.{expert}.{ours}"
                for expert in range(self.options.experts)
                for theirs, ours in matrices.items()
            },
            **{
                f"shared_experts.{name}_proj.weight": f"shared.{name}"
                for name in matrices.values()
                if self.options.shared_experts
            },
            **{f"routed_expert_{theirs}.weight": ours for ours, theirs in latent.items() if ours in self.parameters()},
        }

    def export_settings(self, layers: list[int]) -> dict[str, Any]:
        moe = self.options
        if not layers:
            return {}
        latent = {"routed_expert_hidden_size": moe.latent_dim, "latent_moe_use_norm": moe.latent_norm}
        return {
            **(latent if moe.latent_dim else {}),
            "moe_layer_freq": 1,
            "moe_intermediate_size": moe.expert_hidden,
            "num_experts": moe.experts,
            "num_experts_per_token": moe.top_k,
            "num_shared_experts": moe.shared_experts,
            "routed_scaling_factor": moe.route_scale,
            "moe_router_activation_func": moe.score,
            "moe_renormalize": moe.renormalise,
            "use_grouped_topk": True,
            "num_expert_group": moe.groups,
            "topk_group": moe.top_groups,
            **{f"moe_{key}": getattr(moe, key) for key in _BALANCING},
        }

    @classmethod
    def import_settings(cls, settings: Settings) -> dict[str, Any]:
        latent_dim = settings.number("routed_expert_hidden_size", default=0) or None
        return {
            "moe.latent_dim": latent_dim,
            **({"moe.latent_norm": settings.flag("latent_moe_use_norm", False)} if latent_dim else {}),
            "moe.experts": settings.number("num_experts", "num_local_experts"),
            "moe.top_k": settings.number("num_experts_per_token", "num_experts_per_tok"),
            "moe.expert_hidden": settings.number("moe_intermediate_size"),
            "moe.shared_experts": settings.number("num_shared_experts", "n_shared_experts", least=0),
            "moe.route_scale": settings.number("routed_scaling_factor", kind=float),
            "moe.score": settings.values.get("moe_router_activation_func", "sigmoid"),
            "moe.renormalise": settings.flag("moe_renormalize", True) and settings.flag("norm_topk_prob", True),
            "moe.groups": settings.number("num_expert_group", "n_group", default=1),
            "moe.top_groups": settings.number("topk_group", default=1),
            **{f"moe.{key}": settings.values[f"moe_{key}"] for key in _BALANCING if f"moe_{key}" in settings.values},
        }

    def outside_kimi_linear(self) -> str:
        moe = self.options
        if (moe.score, moe.renormalise, moe.groups) != ("sigmoid", True, 1):
            return "it has another router"
        if moe.latent_dim:
            return "its experts work on a latent"
        return "" if moe.shared_experts else "it has no shared expert"
