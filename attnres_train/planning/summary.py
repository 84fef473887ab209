"""A plan as JSON and as text. Counts are exact; the rest says that it is estimated or simulated."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from tabulate import tabulate

from attnres_train.monitor.console import describe_layout, describe_model, format_bytes
from attnres_train.planning.budget import budget
from attnres_train.planning.memory import fits, peak_memory
from attnres_train.planning.setup import Cluster, Setup
from attnres_train.planning.stage_keys import overrides_between
from attnres_train.planning.timing import SimulatedStep, residual_overhead, simulate_step
from attnres_train.schema.config import Config
from attnres_train.schema.cost import training_flops_per_token


def summarise(setup: Setup, step: SimulatedStep) -> dict[str, Any]:
    pipeline = setup.pipeline
    plan = setup.pipeline.plan
    costs = setup.pipeline.costs
    memory = peak_memory(setup)
    return {
        "parameters": sum(cost.parameters for cost in costs),
        "active_parameters": sum(cost.active for cost in costs),
        "flops_per_token": training_flops_per_token(setup.config),
        "cuts": plan.cuts,
        "forward_tensors": plan.forward_tensors,
        "forward_tensors_uncached": plan.uncached_tensors,
        "pipeline_bytes": pipeline.step_bytes(plan.forward_tensors, setup.element_bytes),
        "pipeline_bytes_uncached": pipeline.step_bytes(plan.uncached_tensors, setup.element_bytes),
        "estimated_memory": [
            {kind: round(count) for kind, count in (asdict(rank) | {"total": rank.total}).items()} for rank in memory
        ],
        "fits": all(fits(rank, setup) for rank in memory),
        "simulated_step": _step_figures(setup, step),
        "budget": budget(setup, step.seconds),
        "simulated_overhead": residual_overhead(setup, step.seconds),
    }


def summarise_best(given: Config, best: Sequence[Config], cluster: Cluster) -> list[dict[str, Any]]:
    """The figures are the first stage's."""
    setups = [Setup(config, cluster) for config in best]
    return [
        {
            "overrides": overrides_between(given, setup.config),
            "estimated_memory": round(max(rank.total for rank in peak_memory(setup))),
            "simulated_step": _step_figures(setup, simulate_step(setup)),
        }
        for setup in setups
    ]


def as_text(setup: Setup, summary: dict[str, Any]) -> str:
    train = setup.config.train
    stages = setup.pipeline.plan.stages
    step = summary["simulated_step"]
    flops = summary["flops_per_token"] * train.global_batch * train.seq_len * train.steps
    flops = sum(stage["flops"] for stage in summary["stages"]) if "stages" in summary else flops
    lines = [
        describe_model(setup.config),
        f"{describe_layout(setup.layout)}, {setup.pipeline.microbatches} microbatch(es), {setup.dtype}",
        f"FLOPs: {summary['flops_per_token']:.3g} a token, {flops:.3g} in {train.steps} steps",
    ]
    if summary["cuts"]:
        keys = ("cuts", "forward_tensors", "forward_tensors_uncached", "pipeline_bytes", "pipeline_bytes_uncached")
        hops: list[Any] = [[f"{a.rank} to {b.rank}" for a, b in pairwise(stages)], *(summary[k] for k in keys)]
        rows: list[Any] = [*zip(*hops, strict=True), ("all", "", *map(sum, hops[2:]))]
        lines += ["", "Hops (tensors for one microbatch; bytes for one step of the whole job, both ways):"]
        lines += table(
            ["ranks", "after sublayer", "tensors", "uncached", "bytes", "uncached"],
            [[*row[:4], *map(format_bytes, row[4:])] for row in rows],
        )
    memory = summary["estimated_memory"]
    lines += ["", "Estimated peak memory of one GPU:"]
    lines += table(["pipeline rank", *memory[0]], [[i, *map(format_bytes, m.values())] for i, m in enumerate(memory)])
    lines += [
        "",
        f"Simulated step: {step['seconds']:.3g} s, {step['tokens_per_second']:,.0f} tokens/s; "
        f"bubble {step['bubble']:.1%}, exposed communication {step['exposed_communication']:.1%}",
    ]
    if overhead := summary["simulated_overhead"]:
        uncached = f" ({overhead['uncached']:+.1%} without the block cache)" if summary["cuts"] else ""
        lines.append(f"Simulated time against PreNorm: {overhead['cached']:+.1%}{uncached}")
    cost = summary["budget"]
    lines += [
        f"Simulated run: {cost['days']:.3g} days, {cost['gpu_hours']:,.0f} GPU-hours, "
        f"{cost['tflops_per_gpu']:.3g} TFLOP/s a GPU, MFU {cost['mfu']:.1%}",
        f"A checkpoint: {format_bytes(cost['checkpoint_bytes'])}, and {format_bytes(cost['host_bytes'])} of each "
        "node's host memory while it is written",
    ]
    if within := summary.get("within_days"):
        lines.append(f"In {within['days']:g} days: {within['tokens']:.3g} tokens, in {within['steps']:,} steps")
    return "\n".join(lines)


def best_as_text(best: list[dict[str, Any]]) -> str:
    rows = [
        [
            f"{(step := layout['simulated_step'])['seconds']:.3g} s",
            f"{step['bubble']:.1%}",
            f"{step['exposed_communication']:.1%}",
            format_bytes(layout["estimated_memory"]),
            layout["overrides"],
        ]
        for layout in best
    ]
    title = "Layouts that fit, by simulated step (memory is estimated):"
    return "\n".join([title, *table(["step", "bubble", "exposed", "memory", "overrides"], rows)])


def basis_as_text(summary: dict[str, Any]) -> str:
    speeds = summary["speeds"]
    assumed = " ".join(f"--{flag} {value:g}" for flag, value in speeds["assumed"].items())
    if speeds["measured_on"]:
        lines = [f"Speeds: measured on {speeds['measured_on']}. These are assumed: {assumed}"]
    else:
        lines = [f"Speeds: all are assumed ({assumed}). `attnres tune` measures yours, for --cluster."]
    if keys := summary["not_modelled"]:
        lines.append(f"Not modelled, so the times above leave out their effect: {' '.join(keys)}")
    return "\n".join(lines)


def _step_figures(setup: Setup, step: SimulatedStep) -> dict[str, float]:
    return {
        "seconds": step.seconds,
        "tokens_per_second": setup.config.train.global_batch * setup.config.train.seq_len / step.seconds,
        "bubble": step.bubble,
        "exposed_communication": step.exposed_communication,
    }


def table(header: list[str], rows: list[list[Any]]) -> list[str]:
    return [
        "  " + line for line in tabulate(rows, header, "plain", stralign="right", disable_numparse=True).splitlines()
    ]
