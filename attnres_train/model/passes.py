"""The steps of a pass: its arithmetic, its collectives and its weight gradients.

Sizes are for one rank and microbatch, with even routing.
"""

from typing import Literal, NamedTuple

from attnres_parallel.runtime.layout import splits_product
from attnres_train.model.shapes import COLUMN, ROW, ParameterSpec, Sharding, Workload

# `nodes` is the first level of a token's way to its experts, where those span nodes.
Link = Literal["tensor", "context", "expert", "nodes"]


class TracedWeight(NamedTuple):
    """A parameter, as the simulation sees it."""

    part: int  # 0 is the embedding, and the sublayers and the head follow
    name: str
    kind: Sharding
    elements: float  # on this rank
    sides: tuple[float, float]  # of each of its matrices there: the inputs and the outputs


class Computation(NamedTuple):
    """Arithmetic that the pass waits for."""

    flops: float
    weight: TracedWeight | None = None  # of a GEMM
    rows: float = 0  # that each of its matrices takes


class Wgrad(NamedTuple):
    """A weight gradient's GEMM."""

    work: Computation
    can_wait: bool = True  # in the backlog


class StartCollective(NamedTuple):
    """Posts a collective."""

    link: Link
    elements: float  # that leave this rank
    is_sum: bool = False


class WaitCollective(NamedTuple):
    """Waits for all that has started on the link."""

    link: Link
    overlapped: float  # its size, if the backlog overlaps it; else 0


Op = Computation | Wgrad | StartCollective | WaitCollective


class Passes(NamedTuple):
    """The steps of a forward pass, and of its backward pass."""

    forward: tuple[Op, ...] = ()
    backward: tuple[Op, ...] = ()

    @property
    def weights(self) -> list[TracedWeight]:
        """The weights of the forward pass, in the order of use."""
        return list(
            dict.fromkeys(step.weight for step in self.forward if isinstance(step, Computation) and step.weight)
        )


class OpTracer:
    """Gives the steps of each parallel operation, for one part of the model."""

    def __init__(self, load: Workload, part: int, parameters: dict[str, ParameterSpec], prefix: str = "") -> None:
        self._prefix = prefix  # tells the modules of one part apart
        self.load = load
        self._part = part
        self._parameters = parameters

    def linear(self, name: str, kind: Sharding | None = None) -> Passes:
        """Returns the passes of a linear layer with the parameter of this name."""
        parameter = self._parameters[name]
        work = self.gemm(name, kind)
        if parameter.split_axis is None or self.load.tp == 1:
            return Passes((work,), (work, Wgrad(work)))
        inputs = next(iter(parameter.shapes.values()))[1]
        outputs = parameter.size // inputs
        if parameter.split_axis == COLUMN:
            start, local, others, finish = self._around(work, inputs, outputs)
            scatter = start._replace(is_sum=True)
            return Passes((start, *local, finish, others), (start, others, scatter, *local, Wgrad(work), finish))
        start, local, others, finish = self._around(work, outputs, inputs)
        scatter = start._replace(is_sum=True)
        return Passes((others, scatter, *local, finish), (start, *local, finish, others, Wgrad(work)))

    def gemm(self, name: str, kind: Sharding | None = None) -> Computation:
        load = self.load
        parameter = self._parameters[name]
        pairs = load.tokens * parameter.top_k
        ranks = load.ep if parameter.experts else 1 if parameter.split_axis is None else load.tp
        share = (parameter.experts or 1) / ranks  # of its tensors, on this rank
        inputs = next(iter(parameter.shapes.values()))[-1]
        outputs = parameter.size / inputs
        sides = {COLUMN: (inputs, outputs / load.tp), ROW: (inputs / load.tp, outputs), None: (inputs, outputs)}
        kind = kind or parameter.sharding
        weight = TracedWeight(
            self._part, self._prefix + name, kind, parameter.size * share, sides[parameter.split_axis]
        )
        return Computation(parameter.flops * load.tokens, weight, pairs / share)

    def feed_forward(self, first: str, second: str) -> Passes:
        """Selective activation checkpointing repeats the first GEMM."""
        both = chain(self.linear(first), self.linear(second))
        repeated = self.linear(first).forward * (self.load.recompute == "selective")
        return both._replace(backward=repeated + both.backward)

    def mixing(self, flops_per_token: float) -> Passes:
        flops = flops_per_token * self.load.tokens
        return Passes((Computation(flops),), (Computation(2 * flops),))

    def all_gather(self, width: int) -> Passes:
        """Returns the passes of a blocking all-gather over the tensor-parallel ranks."""
        elements = (self.load.tp - 1) * self.load.tokens * width
        return Passes(
            *(
                (StartCollective("tensor", elements, is_sum), WaitCollective("tensor", 0))
                for is_sum in (False, True)
                if elements
            )
        )

    def ulysses(self, width: int) -> Passes:
        """`width` counts all tensor-parallel ranks' heads."""
        cp = self.load.cp
        return overlapped_all_to_all("context", width * self.load.tokens * (1 - 1 / cp)) if cp > 1 else Passes()

    def _around(
        self, work: Computation, exchanged: int, other: int
    ) -> tuple[StartCollective, list[Computation], Computation, WaitCollective]:
        """A GEMM's collective, with its work on this rank's tokens and on the others'."""
        tp = self.load.tp
        start = StartCollective("tensor", (tp - 1) * self.load.tokens * exchanged)
        local = [work._replace(flops=work.flops / tp, rows=work.rows / tp)] * splits_product(exchanged, other // tp)
        share = 1 - len(local) / tp
        others = work._replace(flops=work.flops * share, rows=work.rows * share)
        return start, local, others, WaitCollective("tensor", start.elements)


def chain(*operations: Passes) -> Passes:
    return Passes(
        tuple(step for operation in operations for step in operation.forward),
        tuple(step for operation in reversed(operations) for step in operation.backward),
    )


def overlapped_all_to_all(link: Link, elements: float, beside: Passes = Passes()) -> Passes:
    """An all-to-all, under which `beside` and waiting weight gradients run."""
    return Passes(*((StartCollective(link, elements), *steps, WaitCollective(link, elements)) for steps in beside))
