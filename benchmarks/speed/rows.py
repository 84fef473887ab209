"""Each row's arms, and its figures beside their targets. A row yields its results as they come."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from benchmarks.speed import peers
from benchmarks.speed.arms import Arms, Result
from benchmarks.speed.residual_path import PEERS, Case, time_path
from benchmarks.speed.whole_step import config_for, most_experts_that_fit, time_step

Results = Iterator[tuple[str, Any]]

MAIN_CASE = Case(width=2304, tokens=16384, sublayers=54, block_size=6)
# Fewer tokens in the last two, so that peers which stack their sources fit too. Only 2048 suits every peer.
OTHER_CASES = [Case(1168, 16384, 54, 6), Case(7168, 4096, 54, 6), Case(2048, 8192, 32, 1)]


def residual(arms: Arms) -> Results:
    case, found = _sized(MAIN_CASE, arms), {}
    for name in ("ours", "prenorm"):
        found[name] = arms.ours(time_path, name, case)
        yield name, found[name]
    yield "ours / prenorm (at most 2.1)", _ratio(found["ours"], found["prenorm"], "busy_ms")
    for name in ("fla", "liger", "fast-attnres"):  # the fourth needs a width that is a power of two
        found[name] = arms.peer(time_path, name, case, share=0.8)  # FLA compiles a hundred kernels
        yield name, found[name]
    yield "fla / ours (at least 3)", _ratio(found["fla"], found["ours"], "busy_ms")


def residual_sizes(arms: Arms) -> Results:
    cases = [_sized(case, arms) for case in OTHER_CASES]
    if not arms.is_rehearsal:  # compiles them all at once, on a few tokens
        warm_ups = [(time_path, (name, case._replace(tokens=256))) for name in ("ours", *PEERS) for case in cases]
        arms.together(warm_ups, share=0.4)
    ours = {case: arms.ours(time_path, "ours", case) for case in cases}
    yield from ((f"{case}: ours", result) for case, result in ours.items())
    for number, (name, case) in enumerate(runs := list(product(PEERS, cases))):
        result = arms.peer(time_path, name, case, share=min(1, 2 / (len(runs) - number)))
        yield f"{case}: {name}", result
        yield f"{case}: {name} / ours (above 1)", _ratio(result, ours[case], "busy_ms")


def overhead_48b(arms: Arms) -> Results:
    experts = most_experts_that_fit("48b", arms.device)
    yield "experts", experts
    yield from _twins(arms, "48b", f"model.moe.experts={experts}", "at most 1.02")


def overhead_436m(arms: Arms) -> Results:
    return _twins(arms, "436m", "", "at most 1.03")


def throughput(arms: Arms) -> Results:
    """All with AdamW, which every peer has. A peer that runs out of memory has its microbatch halved."""
    config = config_for("436m-gqa", "optim=adamw", arms.device)
    yield "ours, with AttnRes (MFU at least 0.35)", (ours := arms.ours(time_step, config))
    yield "ours, with Muon too", arms.ours(time_step, config_for("436m-gqa", "", arms.device))
    for number, (name, time_peer) in enumerate(peers.PEERS.items()):
        size = config.train.micro_batch
        result: Result = {"error": "OutOfMemoryError"}
        while size and "OutOfMemory" in result.get("error", ""):
            sized = replace(config, train=replace(config.train, micro_batch=size))
            result, size = arms.peer(time_peer, sized, share=1 / (len(peers.PEERS) - number)), size // 2
        yield name, result
        handicap = ", which lacked Transformer Engine" if result.get("transformer_engine") is False else ""
        yield f"ours / {name}{handicap} (at least 1.25)", _ratio(ours, result, "tokens_per_second")


def idle(arms: Arms) -> Results:
    """The overhead rows give it for their models, whose KDA kernels take minutes each to compile."""
    for size in (4, 2, 1):
        result = arms.ours(time_step, config_for("436m-gqa", f"train.micro_batch={size}", arms.device))
        yield f"microbatch {size}", result
        yield f"microbatch {size}: idle (under 0.05)", result.get("idle")


def _twins(arms: Arms, model: str, overrides: str, target: str) -> Results:
    """In the order A B B A, which cancels a steady drift of the card's clock."""
    found: dict[str, list[Result]] = {"block": [], "prenorm": []}
    for number, name in enumerate(("block", "prenorm", "prenorm", "block")):
        if number == 2 and arms.seconds_left < 150:  # a cold cache has left time for one pair
            break
        found[name].append(arms.ours(time_step, config_for(model, f"{overrides} residual={name}", arms.device)))
        yield f"{name} {len(found[name])}", found[name][-1]
    for key, limit in {"step_ms": target, "peak_gib": "at most 1.05"}.items():
        ratios = [ratio for block, twin in zip(*found.values(), strict=True) if (ratio := _ratio(block, twin, key))]
        yield f"block / prenorm, {key} ({limit})", round(statistics.fmean(ratios), 4) if ratios else None


def _sized(case: Case, arms: Arms) -> Case:
    return Case(case.width // 144 * 8, 3, 4, min(case.block_size, 3)) if arms.is_rehearsal else case


def _ratio(above: Result, below: Result, key: str) -> float | None:
    return round(above[key] / below[key], 4) if above.get(key) and below.get(key) else None
