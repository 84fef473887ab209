"""The pipeline's plan and programs for a configuration, without processes or memory."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise

from attnres_parallel.ops.wgrad_backlog import OverlapBudget
from attnres_parallel.pipeline.cuts import default_cuts
from attnres_parallel.pipeline.orders import Compute, Pass, evaluation_order, training_order, with_late_weight_passes
from attnres_parallel.pipeline.plan import Plan, Stage, make_plan
from attnres_parallel.pipeline.program import Action, make_programs, with_replica_exchanges
from attnres_parallel.runtime.layout import Layout
from attnres_train.model.cost import Cost
from attnres_train.model.outline import stage_outline
from attnres_train.model.passes import Passes, WaitCollective, Wgrad
from attnres_train.model.shapes import Workload
from attnres_train.residual.scheme import scheme_for
from attnres_train.schema.config import Config
from attnres_train.schema.cost import part_costs


class Pipeline:
    """Cuts the model into stages, and makes each rank's program."""

    def __init__(
        self,
        config: Config,
        layout: Layout,
        device_type: str = "cuda",
        node_ranks: int = 0,
        costs: Sequence[Cost] | None = None,
    ) -> None:
        """`costs` are `part_costs(config)`. No layout changes them, so a search of layouts counts them once."""
        model = config.model
        train = config.train
        parallel = layout.config
        self._layout = layout
        self._recompute = train.recompute
        # The embedding's gradient is a step's last, so weight gradients of the last pass wait, to run while it travels.
        self._overlaps_embedding = (
            layout.overlaps and layout.dp > 1 and not layout.splits_backward and train.recompute == "none"
        )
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
            enough = min(self.microbatches, 4 * parallel.pp)  # for the steady state to count
            cuts = default_cuts(
                tuple(flops), live, layout.schedule, parallel.pp, layout.chunks, enough, layout.defers_wgrads
            )
        self.plan: Plan = make_plan(layout.placement, cuts, model.sublayers, carried, layout.config.block_cache)
        # Each stage's slice of the list of embedding, sublayers and head.
        self.parts = [slice(*ends) for ends in pairwise([0, *(cut + 1 for cut in cuts), len(flops)])]
        self._stage_flops = [sum(flops[part]) for part in self.parts]

        self._model = model
        self.load = Workload(
            tokens=self.message_shape[0],
            positions=train.seq_len,
            micro_batch=train.micro_batch,
            tp=parallel.tp,
            cp=parallel.cp,
            ep=parallel.ep,
            node_ranks=node_ranks,
            recompute=train.recompute,
            fast_paths=config.fast_paths_on(device_type),
            element_bytes=2 if train.dtype_on(device_type) == "bfloat16" else 4,
            is_compiled=train.compiles_on(device_type),
        )

    @cached_property
    def outlines(self) -> list[Passes]:
        """The operations of each stage's passes."""
        return [stage_outline(self._model, self.load, range(part.start, part.stop), self.scheme) for part in self.parts]

    @cached_property
    def overlap_budgets(self) -> dict[tuple[Pass, int], OverlapBudget]:
        """A backward pass spreads half of its wgrads over its collectives, and the next forward pass the rest.

        They would pin what recomputation has just rebuilt, so with that only a layer's worth may wait.
        """
        overlap_budgets = {}
        if self._overlaps_embedding:
            work = sum(step.work.flops for step in self.outlines[0].backward if isinstance(step, Wgrad))
            overlap_budgets[Pass.BACKWARD, 0] = OverlapBudget(most_held=work / 2)
        for stage, passes in zip(self.plan.stages, self.outlines, strict=True) if self._layout.defers_wgrads else ():
            forward, backward = (
                tuple(s.overlapped for s in steps if isinstance(s, WaitCollective) and s.overlapped) for steps in passes
            )
            work = sum(step.work.flops for step in passes.backward if isinstance(step, Wgrad))
            held = work * self.waiting_share(stage)
            overlap_budgets[Pass.FORWARD, stage.index] = OverlapBudget(forward, math.inf)
            overlap_budgets[Pass.BACKWARD, stage.index] = OverlapBudget(
                backward, work - held, math.inf if self._recompute == "none" else held
            )
        return overlap_budgets

    def waiting_share(self, stage: Stage) -> float:
        """Returns the share of a stage's weight gradients that its backward pass leaves for later."""
        if not self._layout.defers_wgrads:
            return float(self._layout.splits_backward)
        return 0.5 if self._recompute == "none" else 2 / max(4, len(stage.sublayers))

    def flops_per_token(self, compute: Compute) -> float:
        """An estimate, for the order of messages. Input and weight gradients are each taken to cost a forward pass."""
        waiting = self.waiting_share(self.plan.stages[compute.stage])
        overlapping = 0.9 * waiting * self._layout.defers_wgrads
        passes = {
            Pass.FORWARD: 1 + overlapping,
            Pass.BACKWARD: 2 - waiting + (self._recompute == "full"),
            Pass.WEIGHTS: waiting - overlapping,
        }
        return passes[compute.kind] * self._stage_flops[compute.stage]

    def training_orders(self, microbatches: int) -> list[list[Compute]]:
        layout = self._layout
        ranks = self._layout.config.pp
        orders = [
            training_order(layout.schedule, rank, ranks, layout.chunks, microbatches, self._recompute != "none")
            for rank in range(ranks)
        ]
        return list(map(with_late_weight_passes, orders)) if layout.defers_wgrads else orders

    def training_programs(self, microbatches: int) -> list[list[Action]]:
        overlaps = self._layout.overlaps
        programs = make_programs(self.plan, self.training_orders(microbatches), self.flops_per_token, overlaps)
        if self._overlaps_embedding:
            programs[0].append(Compute(Pass.WEIGHTS, 0, microbatches - 1))
        return [with_replica_exchanges(program, overlaps) for program in programs]

    def rehearsal_program(self, rank: int) -> list[Action]:
        """Takes one microbatch through a rank's stages and back, without messages."""
        stages = [stage.index for stage in self.plan.stages_on(rank)]
        backward = (Pass.BACKWARD, Pass.WEIGHTS) if self._layout.splits_backward else (Pass.BACKWARD,)
        passes = [Compute(Pass.FORWARD, stage, 0) for stage in stages]
        passes += [Compute(kind, stage, 0) for stage in reversed(stages) for kind in backward]
        return with_replica_exchanges(passes, self._layout.overlaps)

    def evaluation_programs(self, microbatches: int) -> list[list[Action]]:
        stages = [[stage.index for stage in self.plan.stages_on(rank)] for rank in range(self.plan.ranks)]
        orders = [evaluation_order(rank_stages, microbatches) for rank_stages in stages]
        return make_programs(self.plan, orders, self.flops_per_token, self._layout.overlaps)

    def step_bytes(self, tensors: list[int], element_bytes: int) -> list[int]:
        """What each hop moves in one step, over the whole job and both ways, given its tensors a microbatch."""
        tokens, hidden = self.message_shape
        messages = 2 * self.microbatches * self._layout.stage_ranks
        return [count * tokens * hidden * element_bytes * messages for count in tensors]
