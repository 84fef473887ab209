"""Whole steps on a CPU: ours with AttnRes against each peer's best setting without, and against our PreNorm twin."""

import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from attnres_parallel.runtime.errors import require
from attnres_train.loading import load_config
from attnres_train.schema.config import Config
from benchmarks.speed.peers import PEERS, settings_of
from benchmarks.speed.trainers import our_trainer, peer_trainer
from benchmarks.speed.turns import Runner, Start, StepTime, paired_ratio, take_turns

# A DeepSeek-style model of 61M parameters. A step is two microbatches, so gradients accumulate.
SHAPE = (
    "model.layers=8 model.hidden=512 model.heads=8 model.kv_heads=2 model.head_dim=64 model.vocab_size=8192 "
    "model.mlp_hidden=1280 model.moe.experts=16 model.moe.top_k=4 model.moe.expert_hidden=256 "
    "model.moe.shared_experts=1 model.moe.dense_layers=1 residual.block_size=4 "
    "train.seq_len=512 train.micro_batch=1 train.global_batch=2"
)
OURS = ("block", "prenorm", "full")
ARMS = (*OURS, *PEERS)
_SELECTION_ROUNDS = 3
_WARM_UP_SECONDS = 600


@dataclass(frozen=True)
class CpuThroughput:
    """One run of the comparison. An arm of ours may have keys of its own: `block train.compile=false`."""

    arms: Sequence[str]
    overrides: Sequence[str]
    dtype: str
    threads: int
    rounds: int

    def __post_init__(self) -> None:
        require(self.rounds >= 2, f"--rounds={self.rounds} gives no spread. Set it to 2 or more.")
        require(self.threads >= 1, f"--threads={self.threads} must be at least 1.")
        for arm in self.arms:
            is_known = arm in PEERS or arm.partition(" ")[0] in OURS
            require(is_known, f"There is no arm {arm!r}. Choose from {', '.join(ARMS)}.")
            self._config(arm)

    def results(self) -> Iterator[tuple[str, Any]]:
        yield "shape", " ".join([SHAPE, *self.overrides])
        yield "run", {"dtype": self.dtype, "threads": self.threads, "rounds": self.rounds}
        with ExitStack() as stack:
            runners: dict[str, Runner] = {}
            for arm in (arm for arm in self.arms if arm in PEERS):
                candidates = self._warm_up(self._settings(arm), stack)
                best, figures = _fastest(candidates)
                yield f"{arm}: settings", figures
                if best:
                    runners[arm] = best
            ours = {arm: partial(our_trainer, self._config(arm)) for arm in self.arms if arm not in PEERS}
            for arm, runner in self._warm_up(ours, stack).items():
                if "error" in runner.facts:
                    yield arm, runner.facts
                else:
                    runners[arm] = runner
            times = take_turns({arm: runners[arm] for arm in self.arms if arm in runners}, self.rounds)
        for arm, own in times.items():
            yield arm, self._medians(arm, own) | runners[arm].facts
        yield from comparisons(times)
        yield "rounds_ms", {arm: [[round(1e3 * part, 1) for part in each] for each in times[arm]] for arm in times}

    def _config(self, arm: str) -> Config:
        own = f"residual={'prenorm' if arm in PEERS else arm}".split()
        common = f"{SHAPE} optim=adamw train.compile=true train.dtype={self.dtype} run.device=cpu".split()
        return load_config([own[0], *common, *self.overrides, *own[1:]])

    def _settings(self, peer: str) -> dict[str, Start]:
        cpu = torch.device("cpu")
        settings = settings_of(peer, cpu, self.dtype)
        return {str(each): partial(peer_trainer, peer, cpu, self._config(peer), each) for each in settings}

    def _warm_up(self, starts: Mapping[str, Start], stack: ExitStack) -> dict[str, Runner]:
        """Side by side, since nothing is being timed."""

        def start(name: str) -> Runner:
            runner = Runner(starts[name], self.threads, _WARM_UP_SECONDS)
            stack.callback(runner.close)
            return runner

        with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // self.threads)) as pool:
            return dict(zip(starts, pool.map(start, starts), strict=True))

    def _medians(self, arm: str, times: Sequence[StepTime]) -> dict[str, Any]:
        train = self._config(arm).train
        seconds = {part: statistics.median(_part(times, part)) for part in ("step", "gradients", "update")}
        speed = round(train.global_batch * train.seq_len / seconds["step"])
        return {"tokens_per_second": speed} | {f"{part}_ms": round(1e3 * value) for part, value in seconds.items()}


def comparisons(times: Mapping[str, Sequence[StepTime]]) -> Iterator[tuple[str, Any]]:
    """Block's speed against each peer's, and the time of each arm of ours against PreNorm's."""
    if "block" in times:
        speeds = {
            peer: paired_ratio(_part(times[peer], "step"), _part(times["block"], "step"))
            for peer in times
            if peer in PEERS
        }
        for peer, ratio in speeds.items():
            yield f"block / {peer}, speed", ratio
        if speeds:
            fastest = min(speeds, key=lambda peer: speeds[peer]["median"])
            yield "block / the fastest peer, speed (at least 1.25)", {"peer": fastest} | speeds[fastest]
    ours = [arm for arm in times if arm not in PEERS]
    for arm in ours:
        twin = "prenorm" if "prenorm" in ours else ours[0]
        for part in ("gradients", "step") if arm != twin else ():
            target = " (at most 1.06)" if (arm, twin, part) == ("block", "prenorm", "gradients") else ""
            yield (
                f"{arm} / {twin}, {part} time{target}",
                paired_ratio(_part(times[arm], part), _part(times[twin], part)),
            )


def _fastest(candidates: Mapping[str, Runner]) -> tuple[Runner | None, dict[str, Any]]:
    """Ends the others. These rounds only choose: counted in the result, the winner's luck would count too."""
    errors = {name: runner.facts["error"] for name, runner in candidates.items() if "error" in runner.facts}
    working = {name: runner for name, runner in candidates.items() if name not in errors}
    times = take_turns(working, _SELECTION_ROUNDS)
    step_ms = {name: round(1e3 * statistics.median(_part(own, "step"))) for name, own in times.items()}
    best = min(step_ms, key=step_ms.__getitem__, default=None)
    for name, runner in working.items():
        if name != best:
            runner.close()
    return working[best] if best else None, {"best": best, "step_ms": step_ms, "errors": errors}


def _part(times: Sequence[StepTime], part: str) -> list[float]:
    return [getattr(each, part) for each in times]
