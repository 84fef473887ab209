"""Runs one rank's program, whatever schedule made it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.profiler import record_function

from attnres_parallel.ops.wgrad import WgradQueue
from attnres_parallel.ops.wgrad_backlog import OverlapBudget
from attnres_parallel.params.gather import ParamGatherer
from attnres_parallel.params.gradients import GradientReducer
from attnres_parallel.pipeline.cache import BlockCache
from attnres_parallel.pipeline.orders import Compute, Pass
from attnres_parallel.pipeline.p2p import P2PCommunicator
from attnres_parallel.pipeline.plan import Plan
from attnres_parallel.pipeline.program import Action, Gather, Message, Receive, Reduce, Release, Send, consumer_of
from attnres_parallel.pipeline.state import DepthState

# A stage may call it with its state so far, whenever it has finished a block.
OnProgress = Callable[[DepthState], None]
# (stage, microbatch, incoming state, progress) -> (outgoing state, this stage's share of the loss, if it has one)
StageFunction = Callable[[int, int, DepthState, OnProgress], tuple[DepthState, Tensor | None]]


class _Graph(NamedTuple):
    """What a backward pass needs. Outputs are held by their edges alone, so that a sent one can be freed."""

    inputs: DepthState
    blocks: dict[int, GradientEdge]
    live: list[GradientEdge]
    loss: Tensor | None


class Executor:
    """Runs the passes, p2p transfers and reductions of a program, and keeps the block cache."""

    def __init__(
        self,
        plan: Plan,
        p2p: P2PCommunicator,
        weight_gradients: WgradQueue,
        overlap_budgets: Mapping[tuple[Pass, int], OverlapBudget],
        weights: ParamGatherer,
        reducer: GradientReducer,
    ) -> None:
        self._plan = plan
        self._p2p = p2p
        self._weight_gradients = weight_gradients
        self._budgets = overlap_budgets
        self._weights = weights
        self._reducer = reducer
        self._cache = BlockCache()
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._messages: dict[Compute, Message] = {}  # by their consumer

    def run(self, program: Sequence[Action], stage_function: StageFunction) -> None:
        """Gradients accumulate in the parameters. Run a program without backward passes under `no_grad`."""
        weight_passes = {action for action in program if isinstance(action, Compute) and action.kind is Pass.WEIGHTS}
        self._messages = {
            action.message.consumer: action.message for action in program if isinstance(action, Send | Receive)
        }
        for action in program:
            match action:
                case Compute(kind, stage, microbatch):
                    with record_function(f"{kind.name.lower()}: stage {stage}, microbatch {microbatch}"):
                        self._compute(action, stage_function, action._replace(kind=Pass.WEIGHTS) in weight_passes)
                case Send(message):
                    self._p2p.send(message)
                case Receive(message):
                    self._p2p.receive(message)
                case Release(message):
                    self._p2p.release(message)
                case Gather(stage):
                    self._weights.start(stage)
                    self._reducer.clear(stage)
                case Reduce(stage):
                    self._reducer.start(stage)
        if self._cache or self._graphs or self._p2p or self._weight_gradients:
            raise RuntimeError("the program ended with tensors still held")

    def _compute(self, compute: Compute, stage_function: StageFunction, split_backward: bool) -> None:
        key = (compute.stage, compute.microbatch)
        budget = self._budgets.get(compute[:2], OverlapBudget())
        match compute.kind:
            case Pass.FORWARD:
                with self._weight_gradients.in_pass(budget):
                    self._forward(compute, stage_function)
            case Pass.BACKWARD:
                with self._weight_gradients.in_pass(budget, key if split_backward else None):
                    self._backward(compute)
            case Pass.WEIGHTS:
                self._weight_gradients.finish(key)

    def _forward(self, compute: Compute, stage_function: StageFunction) -> None:
        stage = self._plan.stages[compute.stage]
        microbatch = compute.microbatch
        arrived = self._p2p.take(compute) if stage.index else []
        blocks = self._cache.take_blocks(stage, microbatch) | dict(zip(stage.received, arrived, strict=False))
        # Every input is a leaf, a cached block too: each stage's graph is then walked exactly once.
        inputs = DepthState(
            {number: blocks[number].requires_grad_() for number in sorted(blocks)},
            tuple(tensor.requires_grad_() for tensor in arrived[len(stage.received) :]),
        )
        outputs, loss = stage_function(stage.index, microbatch, inputs, partial(self._send_early, compute))

        self._cache.keep_blocks(stage, microbatch, outputs.blocks)
        if consumer := consumer_of(compute, self._plan):
            lacking = self._plan.stages[consumer.stage].received
            self._p2p.put(consumer, [*(outputs.blocks[number] for number in lacking), *outputs.live])
        if torch.is_grad_enabled():
            edges = {number: get_gradient_edge(block) for number, block in outputs.blocks.items()}
            live_edges = [get_gradient_edge(tensor) for tensor in outputs.live]
            self._graphs[stage.index, microbatch] = _Graph(inputs, edges, live_edges, loss)

    def _send_early(self, compute: Compute, state: DepthState) -> None:
        consumer = compute._replace(stage=compute.stage + 1)
        if (message := self._messages.get(consumer)) and message.early:
            lacking = self._plan.stages[consumer.stage].received[: len(message.early)]
            self._p2p.put(consumer, [state.blocks[n] for n in takewhile(state.blocks.__contains__, lacking)])
            self._p2p.send(message, is_whole=False)

    def _backward(self, compute: Compute) -> None:
        """Gradients travel in the reverse order of their tensors, which puts those of relayed blocks last."""
        stage = self._plan.stages[compute.stage]
        microbatch = compute.microbatch
        graph = self._graphs.pop((stage.index, microbatch))
        late = self._messages[compute].late if compute in self._messages else 0
        torch.autograd.backward(*self._roots(compute, graph, late))

        gradients = {number: _gradient(block) for number, block in graph.inputs.blocks.items()}
        if late:
            relayed = self._plan.stages[stage.index + 1].received[:late]
            for number, arrived in zip(relayed, reversed(self._p2p.take(compute)), strict=True):
                gradients[number] = arrived.add_(gradients[number])
        self._cache.keep_gradients(stage, microbatch, gradients)
        if consumer := consumer_of(compute, self._plan):
            returned = [*(gradients[number] for number in stage.received), *map(_gradient, graph.inputs.live)]
            self._p2p.put(consumer, returned[::-1])

    def _roots(self, compute: Compute, graph: _Graph, late: int) -> tuple[list[GradientEdge], list[Tensor]]:
        """A stage's outputs, and their gradients from the next stage and from this rank's later ones."""
        block_gradients = self._cache.take_gradients(self._plan.stages[compute.stage], compute.microbatch)
        live_gradients: list[Tensor] = []
        if compute.stage + 1 < len(self._plan.stages):
            sent = self._plan.stages[compute.stage + 1].received[late:]
            arrived = self._p2p.take(compute, leaving=late)[::-1]
            for number, gradient in zip(sent, arrived, strict=False):
                earlier = block_gradients.get(number)
                block_gradients[number] = gradient if earlier is None else earlier + gradient
            live_gradients = arrived[len(sent) :]

        roots = [*(graph.blocks[number] for number in block_gradients), *graph.live]
        gradients = [*block_gradients.values(), *live_gradients]
        if graph.loss is not None:
            roots.append(get_gradient_edge(graph.loss))
            gradients.append(torch.ones_like(graph.loss))
        return roots, gradients


def _gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
