"""Draws a simulated step."""

import io
from pathlib import Path

from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from attnres_parallel.pipeline.orders import Pass
from attnres_parallel.runtime.errors import require
from attnres_train.files.disk import replace_bytes, writing
from attnres_train.monitor.console import describe_layout
from attnres_train.planning.setup import Setup
from attnres_train.planning.timing import SimulatedStep

_COLOURS = {Pass.FORWARD: "#4c9be8", Pass.BACKWARD: "#f0a04b", Pass.WEIGHTS: "#62b97a"}
_MOST_NUMBERED_PASSES = 100  # on one rank
_TITLE = "Drawn by attnres plan"  # in the metadata, by which a later plan knows the file as one that it may replace


def draw_timeline(setup: Setup, step: SimulatedStep, path: Path) -> None:
    timeline = step.timeline
    plan = setup.pipeline.plan
    figure = Figure(figsize=(13, 1.6 + 0.42 * plan.ranks), layout="constrained")
    axes = figure.subplots()
    for rank, passes in enumerate(timeline.passes):
        shades = {
            stage.index: 1 - 0.55 * i / max(1, setup.layout.chunks - 1) for i, stage in enumerate(plan.stages_on(rank))
        }
        is_sparse = len(passes) <= _MOST_NUMBERED_PASSES
        axes.broken_barh(
            [(1e3 * start, 1e3 * (end - start)) for start, end in passes.values()],
            (rank - 0.4, 0.65),
            facecolors=[to_rgba(_COLOURS[compute.kind], shades[compute.stage]) for compute in passes],
            edgecolor="white",
            linewidth=0.5 * is_sparse,
        )
        for compute, (start, end) in passes.items() if is_sparse else ():
            axes.text(500 * (start + end), rank - 0.06, str(compute.microbatch), ha="center", va="center", size=7)
        sent = [span for message, span in timeline.messages.items() if message.sender == rank]
        axes.broken_barh(
            [(1e3 * start, 1e3 * (end - start)) for start, end in sent], (rank + 0.3, 0.1), color="#333333"
        )
    axes.axvspan(1e3 * timeline.end, 1e3 * step.seconds, color="#dddddd")

    legend = {
        kind.value: colour for kind, colour in _COLOURS.items() if any(c.kind is kind for c in timeline.passes[0])
    }
    legend |= {"send": "#333333", "end of the reduction, and the update": "#dddddd"}
    figure.legend(
        handles=[Patch(color=c, label=name) for name, c in legend.items()], loc="outside lower center", ncols=5
    )
    axes.set(
        xlim=(0, 1e3 * step.seconds),
        ylim=(plan.ranks - 0.5, -0.5),
        yticks=range(plan.ranks),
        ylabel="pipeline rank",
        xlabel="simulated milliseconds (numbers are microbatches; a rank's later stages are paler)",
        title=f"Simulated step. {describe_layout(setup.layout)}",
    )
    figure.savefig(drawn := io.BytesIO(), format=path.suffix[1:].lower(), dpi=110, metadata={"Title": _TITLE})
    with writing(path):
        require(
            not path.exists() or (path.is_file() and _TITLE.encode() in path.read_bytes()),
            f"--timeline {path} is not from an earlier plan, and would be overwritten. Choose another name.",
        )
        path.parent.mkdir(parents=True, exist_ok=True)
    replace_bytes(path, drawn.getvalue())
