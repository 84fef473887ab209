"""Times prefill and decoding with Block AttnRes against its PreNorm twin, at the 48B model's depth and width.

The twins share every sublayer and its weights. With zero queries they also route alike, so only the residual path
differs. They take turns, so that a card's drifting clock is fair to both.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from attnres_train.inference.decoder import Decoder
from attnres_train.inference.launch import join_ranks
from attnres_train.inference.model import Model
from attnres_train.loading import load_config
from attnres_train.residual.scheme import scheme_for
from attnres_train.schema.config import Config
from attnres_train.schema.cost import part_costs
from benchmarks.record import write_record

TARGET = 0.02
SECONDS = 450  # no case starts later
WORKING_MEMORY = 16 * 2**30
CHUNK = 16384
# The phase, the sequences, and the tokens in each prompt.
CASES = [("decode", 1, 2048), ("prefill", 1, 16384), ("decode", 16, 2048), ("decode", 64, 1024), ("prefill", 1, 65536)]
REHEARSAL = [("decode", 2, 8), ("prefill", 1, 32)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inference", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run a small version on the CPU, to test this script")
    parser.add_argument("--out", type=Path, help="the JSON file (default: runs/benchmarks/inference.json)")
    args, started = parser.parse_args(), time.monotonic()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} sees no GPU. Pass --rehearse")
    if args.rehearse:
        print("REHEARSAL on the CPU: this shows nothing about a GPU")
    for results in measure(args.rehearse, SECONDS):
        path = write_record("inference", results, torch.device("cpu" if args.rehearse else "cuda"), args.out)
    print(f"Wrote {path} after {time.monotonic() - started:.0f} s")
    return 0


def measure(is_rehearsal: bool, seconds: float) -> Iterator[dict[str, Any]]:
    """All results so far, after each case. No case starts after `seconds`."""
    started = time.monotonic()
    config = load_config(["model=tiny_hybrid", "run.device=cpu"]) if is_rehearsal else _largest_that_fits()
    rounds, steps = (2, 2) if is_rehearsal else (7, 32)
    cases = REHEARSAL if is_rehearsal else CASES
    results: dict[str, Any] = {"rehearsal": is_rehearsal, "experts": config.model.moe.experts, "target": TARGET}
    results |= {"chunk": CHUNK, "cases": [], "skipped": []}
    print(f"{results['experts']} experts")

    with join_ranks(config, 1) as groups:
        block = Model(config, groups)
        draw_weights(block)
        twins = {"block": block, "prenorm": _prenorm_twin(block)}
        for phase, sequences, tokens in cases:
            case: dict[str, Any] = {"phase": phase, "sequences": sequences, "prompt_tokens": tokens}
            if time.monotonic() - started > seconds:
                results["skipped"].append(case)
                print(f"{case}: skipped, for lack of time")
            else:
                prompts = torch.randint(config.model.vocab_size, (sequences, tokens)).tolist()
                calls = steps if phase == "decode" else 1
                works = {name: _work(model, prompts, phase, calls) for name, model in twins.items()}
                case |= _compare(works, rounds, calls, groups.device)
                del works
                results["cases"].append(case)
                print(
                    f"{phase}, {sequences} x {tokens:,} tokens: PreNorm {case['ms']['prenorm']:.2f} ms, Block "
                    f"{case['ms']['block']:.2f} ms, {case['overhead']:+.2%} against a target of {TARGET:+.0%}",
                    flush=True,
                )
            yield results


def draw_weights(model: Model) -> None:
    """As training would start, but drawn on the device: the host takes minutes over a large model."""
    torch.manual_seed(0)
    parts = {f"weight/{part.name}": part for declared in model.store.declared for part in declared.parts}
    for shard in model.shards():
        if part := parts.get(shard.name):
            shard.values.copy_(part.initializer(torch.randn(part.shape, device=model.groups.device))[shard.box])


def _largest_that_fits() -> Config:
    config, room = load_config(["model=paper_48b", "residual.block_size=6"]), torch.cuda.mem_get_info()[0]
    for experts in range(config.model.moe.experts, 0, -8):
        smaller = replace(config, model=replace(config.model, moe=replace(config.model.moe, experts=experts)))
        if 2 * sum(cost.parameters for cost in part_costs(smaller)) + WORKING_MEMORY <= room:
            return smaller
    sys.exit(f"This GPU's {room / 2**30:.0f} GiB are too few for the model, even with 8 experts.")


def _prenorm_twin(block: Model) -> Model:
    scheme = scheme_for(replace(block.config.residual, name="prenorm"), block.config.model)
    scheme.built = block.stage.scheme.built  # for the pre-norms' gains
    twin = copy.copy(block)
    twin.stage = copy.copy(block.stage)
    twin.stage._modules = block.stage._modules | {"scheme": scheme}
    twin.stage.segments = [range(block.config.model.sublayers)]
    return twin


def _work(model: Model, prompts: list[list[int]], phase: str, calls: int) -> Callable[[], object]:
    if phase == "prefill":
        return lambda: Decoder(model, prompts).prefill(CHUNK)
    decoder = Decoder(model, prompts)
    decoder.prefill(CHUNK)
    # Both twins get the same tokens, and so the same experts.
    draws = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.model.vocab_size, (calls, len(prompts)), generator=draws)
    on_device = tokens.to(model.groups.device)
    return lambda: [decoder.step(step) for step in on_device]


def _compare(works: dict[str, Callable[[], object]], rounds: int, calls: int, device: torch.device) -> dict[str, Any]:
    """The first round compiles and captures, and does not count."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for round_ in range(1 + rounds):
        for name in sorted(works, reverse=round_ % 2 == 1):
            start = _now(device)
            works[name]()
            times[name].append(1e3 * (_now(device) - start) / calls)
    times = {name: own[1:] for name, own in times.items()}
    overhead = statistics.median(a / b for a, b in zip(times["block"], times["prenorm"], strict=True)) - 1
    medians = {name: statistics.median(own) for name, own in times.items()}
    return {"ms": medians, "overhead": overhead, "meets_target": overhead <= TARGET, "rounds_ms": times}


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


if __name__ == "__main__":
    sys.exit(main())
