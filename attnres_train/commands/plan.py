"""Estimate a layout's memory, traffic and speed, without GPUs.

A layout is the way that the parallel.* keys spread a model over the GPUs. This
takes the same keys as `attnres train`, reads no data and builds no model.

examples:
  attnres plan --world 8 model.layers=16 parallel.pp=4 parallel.vpp=2
  attnres plan --world 8 experiment=paper_194m --best 5

In the manual: docs/parallelism.md
"""

import argparse
import json
import math
import sys
from pathlib import Path

from attnres_parallel.runtime.errors import require
from attnres_train.commands.config_flags import add_config_arguments, config_from

FORMAT_VERSION = 1  # of --json

_CLUSTER_FLAGS = {
    "node-gpus": (8, "GPUs in one node"),
    "gpu-gib": (80.0, "GiB of memory on one GPU"),
    "tflops": (400.0, "TFLOP/s that one GPU sustains while it computes"),
    "node-link": (300.0, "GB/s of one GPU within a node, each way"),
    "network-link": (40.0, "GB/s of one GPU between nodes, each way"),
    "memory-speed": (3000.0, "GB/s of one GPU's own memory"),
    "peak-tflops": (989.0, "TFLOP/s of one GPU at its peak, for MFU"),
    "latency": (10.0, "microseconds that a message takes however small it is"),
    "routing-spread": (0.2, "standard deviation of the experts' loads, as a share of their mean"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--world", type=int, required=True, metavar="N", help="the number of ranks (GPUs) in the job")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--timeline", type=Path, metavar="FILE", help="draw the step into a .png, .svg or .pdf")
    parser.add_argument("--best", type=int, metavar="N", help="list the N fastest layouts that fit, and plan the first")
    cluster = parser.add_argument_group("the cluster")
    for flag, (default, text) in _CLUSTER_FLAGS.items():
        cluster.add_argument(
            f"--{flag}", type=type(default), default=default, metavar="N", help=f"{text} (default: {default:g})"
        )


def run(args: argparse.Namespace) -> None:
    for flag in ("world", "best", *_CLUSTER_FLAGS):
        value = getattr(args, flag.replace("-", "_"))
        is_left_out = value is None or (value == 0 and flag in ("latency", "routing-spread"))
        require(is_left_out or 0 < value < math.inf, f"--{flag} {value} must be a number above 0.")
    require(
        not args.timeline or args.timeline.suffix.lower() in (".png", ".svg", ".pdf"),
        f"--timeline {args.timeline} must end in .png, .svg or .pdf.",
    )
    config = config_from(args)
    require(
        config.parallel.engine == "megatron",
        "plan has no estimates for parallel.engine=deepspeed, whose memory and traffic are not the default engine's. "
        "To plan for that one, leave out parallel.engine, parallel.zero and parallel.offload.",
    )

    from attnres_train.planning import stages, summary
    from attnres_train.planning.search import best_layouts
    from attnres_train.planning.setup import Cluster, Setup
    from attnres_train.planning.timing import simulate_step
    from attnres_train.schema.recipe import Recipe

    speeds = (args.tflops * 1e12, args.node_link * 1e9, args.network_link * 1e9, args.memory_speed * 1e9)
    cluster = Cluster(
        args.world,
        args.node_gpus,
        args.gpu_gib * 2**30,
        *speeds,
        args.latency / 1e6,
        args.routing_spread,
        args.peak_tflops * 1e12,
    )
    if args.best:
        print("Searching layouts; a large cluster can take a minute or two.", file=sys.stderr)
        best = best_layouts(config, cluster, args.best)
        require(
            best,
            f"No layout on --world {args.world} fits --gpu-gib {args.gpu_gib:g} and divides train.global_batch="
            f"{config.train.global_batch}. Change one of these.",
        )
        setup, step = best[0]
    else:
        best = []
        step = simulate_step(setup := Setup(config, cluster))

    figures = summary.summarise(setup, step)
    if best:
        figures["best"] = summary.summarise_best(best)
    too_large = [] if figures["fits"] else [("", max(rank["total"] for rank in figures["estimated_memory"]))]
    recipe = Recipe(setup.config)
    if len(recipe.stretches) > 1:
        recipe.check_layout(args.world)
        rows = figures["stages"] = stages.summarise_stages(recipe, cluster)
        figures["budget"] |= stages.whole_budget(rows, cluster)
        figures["fits"] = all(row["fits"] for row in rows)
        too_large += [
            (f" That is in stages.{row['name']}.", row["estimated_memory"]) for row in rows[1:] if not row["fits"]
        ]
    if args.json:
        print(json.dumps({"format_version": FORMAT_VERSION} | figures))
    else:
        parts = [summary.as_text(setup, figures)]
        parts += [stages.stages_as_text(figures["stages"])] if "stages" in figures else []
        parts += [summary.best_as_text(figures["best"])] if best else []
        print(*parts, sep="\n\n")
    for place, needed in too_large:
        print(summary.too_large_warning(setup, needed) + place, file=sys.stderr)
    if args.timeline:
        from attnres_train.planning.picture import draw_timeline

        draw_timeline(setup, step, args.timeline)
