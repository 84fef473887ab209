"""Estimate a layout's memory, traffic and speed, without GPUs.

A layout is the way that the parallel.* keys spread a model over the GPUs. This
takes the same keys as `attnres train`, reads no data and builds no model. Its
speeds are assumed, unless --cluster gives those that `attnres tune` measured.

examples:
  attnres plan --world 8 model.layers=16 parallel.pp=4 parallel.vpp=2
  attnres plan --world 8 experiment=paper_194m --best 5
  attnres plan --world 64 --cluster tuned/cluster.json -cn mine.yaml --days 14

In the manual: docs/parallelism.md
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from attnres_parallel.runtime.errors import require
from attnres_train.commands.config_flags import add_config_arguments, config_from

if TYPE_CHECKING:
    from attnres_train.planning.setup import Cluster
    from attnres_train.schema.config import Config

FORMAT_VERSION = 1  # of --json


class _Flag(NamedTuple):
    """One figure of the cluster."""

    field: str  # of `Cluster`
    unit: float
    default: float
    text: str


_CLUSTER_FLAGS = {
    "node-gpus": _Flag("node_gpus", 1, 8, "GPUs in one node"),
    "gpu-gib": _Flag("gpu_bytes", 2**30, 80.0, "GiB of memory on one GPU"),
    "tflops": _Flag("flops", 1e12, 400.0, "TFLOP/s that one GPU sustains while it computes"),
    "node-link": _Flag("node_link", 1e9, 300.0, "GB/s of one GPU within a node, each way"),
    "network-link": _Flag("network_link", 1e9, 40.0, "GB/s of one GPU between nodes, each way"),
    "memory-speed": _Flag("memory_speed", 1e9, 3000.0, "GB/s of one GPU's own memory"),
    "peak-tflops": _Flag("peak_flops", 1e12, 989.0, "TFLOP/s of one GPU at its peak, for MFU"),
    "latency": _Flag("latency", 1e-6, 10.0, "microseconds that a message takes however small it is"),
    "routing-spread": _Flag("routing_spread", 1, 0.2, "standard deviation of the experts' loads, over their mean"),
}
_NOT_SPEEDS = ("node-gpus", "gpu-gib", "peak-tflops")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--world", type=int, metavar="N", help="the number of ranks (GPUs) in the job; by default that of --cluster"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--timeline", type=Path, metavar="FILE", help="draw the step into a .png, .svg or .pdf")
    parser.add_argument(
        "--best", type=int, metavar="N", help="list the N fastest layouts that fit every stage, and plan the first"
    )
    parser.add_argument("--days", type=float, metavar="N", help="also give the tokens that fit into this time")
    cluster = parser.add_argument_group("the cluster")
    cluster.add_argument(
        "--cluster", type=Path, metavar="FILE", help="a cluster.json from `attnres tune`, in place of these defaults"
    )
    for name, flag in _CLUSTER_FLAGS.items():
        cluster.add_argument(
            f"--{name}", type=type(flag.default), metavar="N", help=f"{flag.text} (default: {flag.default:g})"
        )


def run(args: argparse.Namespace) -> None:
    _check_flags(args)
    given = config = config_from(args)
    require(
        config.parallel.engine == "megatron",
        "plan has no estimates for parallel.engine=deepspeed, whose memory and traffic are not the default engine's. "
        "To plan for that one, leave out parallel.engine, parallel.zero and parallel.offload.",
    )

    from attnres_train.planning import stages, summary
    from attnres_train.planning.budget import within_days
    from attnres_train.planning.limits import not_modelled
    from attnres_train.planning.memory_check import too_large
    from attnres_train.planning.search import best_recipes
    from attnres_train.planning.setup import Setup
    from attnres_train.planning.timing import simulate_step
    from attnres_train.schema.recipe import Recipe
    from attnres_train.serving.advice import describe_engines, engine_refusals

    cluster, speeds = _cluster_from(args, config)
    best = []
    if args.best:
        print("Searching layouts; a large cluster can take a minute or two.", file=sys.stderr)
        best = best_recipes(config, cluster, args.best)
        config = best[0]
    recipe = Recipe(config)
    recipe.check_layout(cluster.world)
    setup = Setup(config, cluster)
    step = simulate_step(setup)

    figures = summary.summarise(setup, step)
    misfits = [] if figures["fits"] else [("", max(rank["total"] for rank in figures["estimated_memory"]))]
    if len(recipe.step_ranges) > 1:
        rows = figures["stages"] = stages.summarise_stages(recipe, cluster)
        figures["budget"] |= stages.whole_budget(rows, cluster)
        figures["fits"] = all(row["fits"] for row in rows)
        places = ["the first stage", *(f"stages.{row['name']}" for row in rows[1:])]
        misfits = [(place, row["estimated_memory"]) for place, row in zip(places, rows, strict=True) if not row["fits"]]
    unseen = (key for config in recipe.configs() for key in not_modelled(Setup(config, cluster)))
    figures |= {"speeds": speeds, "not_modelled": list(dict.fromkeys(unseen))}
    figures["engines"] = engine_refusals(config)
    if args.days:
        figures["within_days"] = within_days(args.days, recipe, figures["budget"]["days"])
    if best:
        figures["best"] = summary.summarise_best(given, best, cluster)

    if args.json:
        print(json.dumps({"format_version": FORMAT_VERSION} | figures))
    else:
        parts = [summary.as_text(setup, figures)]
        parts += [stages.stages_as_text(figures["stages"])] if "stages" in figures else []
        parts += [summary.best_as_text(figures["best"])] if best else []
        print(*parts, describe_engines(figures["engines"]), summary.basis_as_text(figures), sep="\n\n")
    for place, needed in misfits:
        print(f"warning: {too_large(needed, cluster.gpu_bytes, place, '--best 5')}", file=sys.stderr)
    if args.timeline:
        from attnres_train.planning.picture import draw_timeline

        draw_timeline(setup, step, args.timeline)


def _value(args: argparse.Namespace, flag: str) -> Any:
    return getattr(args, flag.replace("-", "_"))


def _check_flags(args: argparse.Namespace) -> None:
    for flag in ("world", "best", "days", *_CLUSTER_FLAGS):
        value = _value(args, flag)
        is_left_out = value is None or (value == 0 and flag in ("latency", "routing-spread"))
        require(is_left_out or 0 < value < math.inf, f"--{flag} {value} must be a number above 0.")
    require(args.world or args.cluster, "plan needs --world N, the number of ranks (GPUs) in the job.")
    require((args.days or 0) <= 10**5, f"--days {args.days} must be at most {10**5}.")
    require(
        not args.timeline or args.timeline.suffix.lower() in (".png", ".svg", ".pdf"),
        f"--timeline {args.timeline} must end in .png, .svg or .pdf.",
    )


def _cluster_from(args: argparse.Namespace, config: Config) -> tuple[Cluster, dict[str, Any]]:
    """With what is measured of it and what is assumed. A flag wins over a measurement."""
    from attnres_train.planning.measured import read_measured
    from attnres_train.planning.setup import Cluster

    assumed = {
        name: flag.default if _value(args, name) is None else _value(args, name)
        for name, flag in _CLUSTER_FLAGS.items()
    }
    fields: dict[str, Any] = {flag.field: assumed[name] * flag.unit for name, flag in _CLUSTER_FLAGS.items()}
    cluster = Cluster(args.world, **fields)
    measured_on = None
    if args.cluster:
        measured = read_measured(args.cluster)
        dtype = config.train.dtype_on(measured.device)
        require(
            config.run.device in ("auto", measured.device) and dtype == measured.dtype,
            f"--cluster {args.cluster} was measured in {measured.dtype} on {measured.device}, but this run has "
            f"train.dtype={config.train.dtype} and run.device={config.run.device}. Run `attnres tune` with those.",
        )
        require(not args.tflops, "--cluster has a speed for each size of GEMM. Leave out either it or --tflops.")
        known = {
            "node-gpus": measured.node_gpus,
            "gpu-gib": measured.memory_bytes,
            "tflops": measured.peak_flops,
            "node-link": measured.node_link,
            "network-link": measured.network_link,
            "memory-speed": measured.memory_speed,
            "peak-tflops": measured.peak_flops,
            "latency": measured.latency,
        }
        used = {name: value for name, value in known.items() if value is not None and _value(args, name) is None}
        fields = {_CLUSTER_FLAGS[name].field: value for name, value in used.items()}
        cluster = replace(cluster, world=args.world or measured.world, measured=measured, **fields)
        unused = {
            "network-link": cluster.world <= cluster.node_gpus,
            "node-link": min(cluster.world, cluster.node_gpus) == 1,
            "latency": cluster.world == 1,
        }
        assumed = {name: value for name, value in assumed.items() if name not in used and not unused.get(name)}
        measured_on = f"{measured.world} x {measured.name}"
    speeds = {name: value for name, value in assumed.items() if name not in _NOT_SPEEDS}
    return cluster, {"measured_on": measured_on, "assumed": speeds}
