"""Simulates one training step, by playing the programs that the ranks would run."""

from dataclasses import dataclass, replace

from attnres_parallel.pipeline.program import Action
from attnres_parallel.pipeline.simulate import Timeline, simulate
from attnres_train.planning.setup import Setup
from attnres_train.planning.simulator import RankSimulator
from attnres_train.planning.speeds import Speeds
from attnres_train.residual.config import ResidualConfig


@dataclass(frozen=True)
class SimulatedStep:
    """How long a step would take, and where the time would go."""

    seconds: float
    bubble: float  # the share of the step in which ranks would idle even over free links
    exposed_communication: float  # the share that the links add
    timeline: Timeline


def simulate_step(setup: Setup) -> SimulatedStep:
    programs = setup.pipeline.training_programs(setup.pipeline.microbatches)
    free_seconds, free = _play(setup, programs, Speeds(setup, with_links=False))
    seconds, timeline = _play(setup, programs, Speeds(setup))
    return SimulatedStep(seconds, free.idle_fraction * free.end / seconds, 1 - free_seconds / seconds, timeline)


def step_seconds(setup: Setup) -> float:
    return _play(setup, setup.pipeline.training_programs(setup.pipeline.microbatches), Speeds(setup))[0]


def residual_overhead(setup: Setup, seconds: float) -> dict[str, float] | None:
    """What AttnRes adds to the step of its PreNorm twin with the same layout and cuts. `seconds` is its own step."""
    config = setup.config
    if not setup.pipeline.scheme.is_two_phase:
        return None
    same_cuts = replace(config.parallel, cuts=tuple(setup.pipeline.plan.cuts))
    twin = step_seconds(Setup(replace(config, residual=ResidualConfig("prenorm"), parallel=same_cuts), setup.cluster))
    flipped = replace(config, parallel=replace(config.parallel, block_cache=not config.parallel.block_cache))
    other = step_seconds(Setup(flipped, setup.cluster))
    cached, uncached = (seconds, other) if config.parallel.block_cache else (other, seconds)
    return {"cached": cached / twin - 1, "uncached": uncached / twin - 1}


def _play(setup: Setup, programs: list[list[Action]], speeds: Speeds) -> tuple[float, Timeline]:
    players = [RankSimulator(setup, speeds, rank, program) for rank, program in enumerate(programs)]
    stages = setup.pipeline.plan.stages
    timeline = simulate(
        programs, lambda action, start: players[stages[action.stage].rank].play(action, start), speeds.hop
    )
    # The gradients' norm makes all ranks wait for the last.
    reduced = max(timeline.end, *(player.finish() for player in players))
    return reduced + max(map(speeds.update, range(len(programs)))), timeline
