"""The pipeline's plan and programs for a configuration, without processes or memory."""

from collections.abc import Sequence
from itertools import pairwise

from attnres_parallel.layout import Layout
from attnres_parallel.pipeline.cuts import balanced_cuts, with_head_charged_to_first_stage
from attnres_parallel.pipeline.orders import Compute, Pass, evaluation_order, training_order
from attnres_parallel.pipeline.plan import Plan, make_plan
from attnres_parallel.pipeline.program import Action, make_programs
from attnres_train.config.schema import Config
from attnres_train.model.cost import Cost, part_costs
from attnres_train.residual.scheme import scheme_for


class Pipeline:
    def __init__(self, config: Config, layout: Layout, costs: Sequence[Cost] | None = None) -> None:
        """`costs` are `part_costs(config)`. No layout changes them, so a search of layouts counts them once."""
        model, train = config.model, config.train
        self._layout, self._recompute = layout, train.recompute
        self.microbatches = train.global_batch // (train.micro_batch * layout.dp)
        self.message_shape = (
            train.micro_batch * train.seq_len // (layout.config.tp * layout.config.cp),
            model.hidden,
        )

        self.scheme = scheme_for(config.residual, model)
        carried = self.scheme.carried
        self.costs = costs or part_costs(config)
        flops = [cost.flops for cost in self.costs]
        flops[0] = model.hidden  # the lookup has no products: it copies one row
        cuts = layout.config.cuts
        if cuts is None:
            live = tuple(carried(cut).live for cut in range(model.sublayers + 1))
            stages = len(layout.placement)
            # The interleaved order runs its stages in step, and with even ranks is often slower.
            charged = with_head_charged_to_first_stage(flops, stages) if layout.schedule == "zbv" else flops
            cuts = balanced_cuts(tuple(charged), stages, live)
        self.plan: Plan = make_plan(layout.placement, cuts, model.sublayers, carried, layout.config.block_cache)
        # Each stage's slice of the list of embedding, sublayers and head.
        self.parts = [slice(*ends) for ends in pairwise([0, *(cut + 1 for cut in cuts), len(flops)])]
        self._stage_flops = [sum(flops[part]) for part in self.parts]

    def flops_per_token(self, compute: Compute) -> float:
        """Input and weight gradients are each taken to cost a forward pass."""
        passes = 1
        if compute.kind is Pass.BACKWARD:
            passes += (not self._layout.splits_backward) + (self._recompute == "full")
        return passes * self._stage_flops[compute.stage]

    def training_orders(self, microbatches: int) -> list[list[Compute]]:
        layout, ranks = self._layout, self._layout.config.pp
        return [
            training_order(layout.schedule, rank, ranks, layout.chunks, microbatches, self._recompute != "none")
            for rank in range(ranks)
        ]

    def training_programs(self, microbatches: int) -> list[list[Action]]:
        return make_programs(self.plan, self.training_orders(microbatches), self.flops_per_token)

    def evaluation_programs(self) -> list[list[Action]]:
        stages = [[stage.index for stage in self.plan.stages_on(rank)] for rank in range(self.plan.ranks)]
        return make_programs(
            self.plan, [evaluation_order(own, self.microbatches) for own in stages], self.flops_per_token
        )

    def step_bytes(self, tensors: list[int], element_bytes: int) -> list[int]:
        """What each hop moves in one step, over the whole job and both ways, given its tensors a microbatch."""
        tokens, hidden = self.message_shape
        messages = 2 * self.microbatches * self._layout.stage_ranks
        return [count * tokens * hidden * element_bytes * messages for count in tensors]
