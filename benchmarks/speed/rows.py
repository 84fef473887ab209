"""Each row's arms, and its figures beside their targets. A row yields its results as they come."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from attnres_train.schema.config import Config
from benchmarks.speed import peers
from benchmarks.speed.arms import Arms, Result
from benchmarks.speed.residual_path import PEERS, Case, time_path
from benchmarks.speed.trainers import time_peer
from benchmarks.speed.whole_step import config_for, most_experts_that_fit, time_step, tuned

Results = Iterator[tuple[str, Any]]

MAIN_CASE = Case(width=2304, tokens=16384, sublayers=54, block_size=6)
# Fewer tokens in the last two, so that peers which stack their sources fit too. Only 2048 suits every peer.
OTHER_CASES = [Case(1168, 16384, 54, 6), Case(7168, 4096, 54, 6), Case(2048, 8192, 32, 1)]
OUR_ARMS = ("ours", "unpadded")  # the default, and with `unpadded_read`


def residual(arms: Arms) -> Results:
    case, found = sized(MAIN_CASE, arms.device), {}
    for name in (*OUR_ARMS, "prenorm"):
        found[name] = arms.ours(time_path, name, case)
        yield name, found[name]
    for name in OUR_ARMS:
        yield f"{name} / prenorm (at most 2.1)", _ratio(found[name], found["prenorm"], "busy_ms")
    for name in ("fla", "liger", "fast-attnres"):  # the fourth needs a width that is a power of two
        found[name] = arms.peer(time_path, name, case, share=0.8)  # FLA compiles a hundred kernels
        yield name, found[name]
    yield "fla / ours (at least 3)", _ratio(found["fla"], found["ours"], "busy_ms")


def residual_sizes(arms: Arms) -> Results:
    cases = [sized(case, arms.device) for case in OTHER_CASES]
    if not arms.is_rehearsal:  # compiles them all at once, on a few tokens
        warm_ups = [(time_path, (name, case._replace(tokens=256))) for name in (*OUR_ARMS, *PEERS) for case in cases]
        arms.error_guard(warm_ups, share=0.4)
    ours = {case: arms.ours(time_path, "ours", case) for case in cases}
    yield from ((f"{case}: ours", result) for case, result in ours.items())
    yield from ((f"{case}: unpadded", arms.ours(time_path, "unpadded", case)) for case in cases)
    for number, (name, case) in enumerate(runs := list(product(PEERS, cases))):
        result = arms.peer(time_path, name, case, share=min(1, 2 / (len(runs) - number)))
        yield f"{case}: {name}", result
        yield f"{case}: {name} / ours (above 1)", _ratio(result, ours[case], "busy_ms")


def overhead_48b(arms: Arms) -> Results:
    experts = min(most_experts_that_fit("48b", arms.device, keys) for keys in _paths(arms).values())
    yield "experts", experts
    yield from _twins(arms, "48b", f"model.moe.experts={experts}", "at most 1.02")


def overhead_436m(arms: Arms) -> Results:
    return _twins(arms, "436m", "", "at most 1.03")


def throughput(arms: Arms) -> Results:
    """All with AdamW, which every peer has. A peer that runs out of memory has its microbatch halved."""
    ours = {}
    for path, overrides in _paths(arms).items():
        ours[path] = arms.ours(time_step, config_for("436m-gqa", f"optim=adamw {overrides}", arms.device))
        yield f"ours, {path}, with AttnRes (MFU at least 0.35)", ours[path]
    config = config_for("436m-gqa", "optim=adamw", arms.device)
    for number, name in enumerate(peers.PEERS):
        result = peer_that_fits(arms, name, config, share=1 / (len(peers.PEERS) - number))
        yield name, result
        handicap = ", which lacked Transformer Engine" if result.get("transformer_engine") is False else ""
        for path, own in ours.items():
            yield f"ours, {path} / {name}{handicap} (at least 1.25)", _ratio(own, result, "tokens_per_second")


def peer_that_fits(arms: Arms, name: str, config: Config, share: float) -> Result:
    size = config.train.micro_batch
    result: Result = {"error": "OutOfMemoryError"}
    while size and "OutOfMemory" in result.get("error", ""):
        smaller = replace(config, train=replace(config.train, micro_batch=size))
        result = arms.peer(time_peer, name, smaller, share=share)
        size //= 2
    return result


def idle(arms: Arms) -> Results:
    """With Muon. The overhead rows give it for their models, whose KDA kernels take minutes each to compile."""
    for size, (path, overrides) in product((4, 2, 1), _paths(arms).items()):
        result = arms.ours(time_step, config_for("436m-gqa", f"train.micro_batch={size} {overrides}", arms.device))
        yield f"microbatch {size}, {path}", result
        yield f"microbatch {size}, {path}: idle (under 0.05)", result.get("idle")


def _paths(arms: Arms) -> dict[str, str]:
    return {"default": "", "tuned": tuned(arms.device)}


def _twins(arms: Arms, model: str, overrides: str, target: str) -> Results:
    """A pair on each path, and then again in the other order, which cancels a steady drift of the card's clock."""
    pairs: dict[str, list[dict[str, Result]]] = {path: [] for path in _paths(arms)}
    orders = [("block", "prenorm"), ("prenorm", "block")]
    for order, (path, keys) in product(orders[: 1 if arms.is_rehearsal else 2], _paths(arms).items()):
        if any(pairs.values()) and arms.seconds_left < 150:  # too little for another pair
            break
        pairs[path].append(pair := {})
        for name in order:
            pair[name] = arms.ours(time_step, config_for(model, f"{overrides} {keys} residual={name}", arms.device))
            yield f"{name} {len(pairs[path])}, {path}", pair[name]
    for path, (key, limit) in product(pairs, {"step_ms": target, "peak_gib": "at most 1.05"}.items()):
        ratios = [ratio for pair in pairs[path] if (ratio := _ratio(pair["block"], pair["prenorm"], key))]
        yield f"block / prenorm, {path}, {key} ({limit})", round(statistics.fmean(ratios), 4) if ratios else None


def sized(case: Case, device: torch.device) -> Case:
    return Case(case.width // 144 * 8, 3, 4, min(case.block_size, 3)) if device.type == "cpu" else case


def _ratio(above: Result, below: Result, key: str) -> float | None:
    return round(above[key] / below[key], 4) if above.get(key) and below.get(key) else None
