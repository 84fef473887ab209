"""The report as one HTML page that needs no other file. All text reaches it through `_tag`, which escapes it."""

import base64
import html
import math
from collections.abc import Iterable, Sequence

from attnres_train.report.comparison import LOSSES, TAIL, Comparison, Gap
from attnres_train.report.experiments import Experiment, Spread
from attnres_train.report.pictures import Picture, Pictures
from attnres_train.report.runs import Run
from attnres_train.report.scaling import Scaling

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>attnres report</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1d232a; background: white; max-width: 1240px; margin: 2em auto;
       padding: 0 1em; }
h2 { margin-top: 1.8em; border-bottom: 1px solid #d5dae0; }
p, li { max-width: 62em; overflow-wrap: anywhere; }
ul { background: #fff7e3; border-left: 4px solid #e3a621; padding: 0.6em 1em 0.6em 2em; }
.table { overflow-x: auto; margin: 1em 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 0.25em 0.8em; text-align: right; white-space: nowrap; border-bottom: 1px solid #e6e9ed; }
th { vertical-align: bottom; white-space: normal; border-bottom-color: #8a949e; }
th:first-child, td:first-child { text-align: left; white-space: pre-wrap; }
figure { margin: 1.5em 0; }
figcaption { color: #59636e; }
img { max-width: 100%; }
summary { cursor: pointer; font-weight: 600; margin: 0.5em 0; }
</style>"""
_ABSENT = "\N{EN DASH}"


def render_page(comparison: Comparison, pictures: Pictures) -> str:
    runs = [run for experiment in comparison.experiments for run in experiment.runs]
    finished = sum(run.finished for run in runs)
    parts = [
        _HEAD,
        _tag("h1", "attnres report"),
        _tag("p", f"Runs: {len(runs)}, of which finished: {finished}. Experiments: {len(comparison.experiments)}."),
        _notes(comparison.notes),
        _tag("h2", "Final loss"),
        _tag(
            "p",
            "In nats a token: the mean ± the standard deviation over finished seeds. Validation loss is the last one, "
            f"and training loss is {TAIL}. The difference is in {LOSSES[comparison.metric]}, ± its standard error, "
            "against the PreNorm experiment with the same other settings. Below zero is better.",
        ),
        _final_table(comparison),
        *map(_figure, pictures.final),
        _tag("h2", "Loss curves"),
        *map(_figure, pictures.curves),
        _tag("h2", "Scaling"),
        _notes(comparison.scaling.notes),
        *map(_figure, pictures.scaling),
        *_scaling_tables(comparison.scaling, LOSSES[comparison.metric]),
        _tag("h2", "Depth diagnostics"),
        *_depth_sections(comparison.experiments, pictures.depth),
        _tag("h2", "Settings that differ"),
        _settings_table(comparison.experiments),
        _tag("h2", "Runs"),
        _runs_table(comparison.experiments),
        "</html>\n",
    ]
    return "\n".join(filter(None, parts))


def _final_table(comparison: Comparison) -> str:
    def loss(spread: Spread | None, seeds: int) -> str:
        if not spread:
            return _ABSENT
        text = f"{spread.mean:.4f}" + ("" if spread.std is None else f" ± {spread.std:.4f}")
        return text if spread.count == seeds else f"{text} ({spread.count} of {seeds})"

    def difference(gap: Gap | None) -> str:
        if not gap:
            return _ABSENT
        return f"{gap.difference:+.4f}" + ("" if gap.standard_error is None else f" ± {gap.standard_error:.4f}")

    costs = {"tokens": ",.0f", "flops": ".3g", "seconds": ",.0f"}
    rows = [
        [
            each.title,
            f"{len(each.finished)} of {len(each.runs)}",
            *(loss(each.final(metric), len(each.finished)) for metric in LOSSES),
            difference(comparison.gaps.get(each)),
            *(format(spread.mean, form) if (spread := each.final(name)) else _ABSENT for name, form in costs.items()),
        ]
        for each in comparison.experiments
    ]
    header = ["Experiment", "Finished", "Validation", "Training", "Against PreNorm", "Tokens", "FLOPs", "Seconds"]
    return _table(header, rows)


def _scaling_tables(scaling: Scaling, loss_name: str) -> Iterable[str]:
    if scaling.fits:
        yield _tag("p", f"L = A C^-a, where L is the final {loss_name} and C is in PFLOP/s-days.")
        yield _table(
            ["Scheme", "A", "a", "Sizes", "Measured C", "Largest miss, nats"],
            (
                [
                    fit.scheme,
                    f"{fit.coefficient:.4f}",
                    f"{fit.exponent:.4f}",
                    len(fit.points),
                    f"{fit.span[0]:.3g} to {fit.span[1]:.3g}",
                    f"{fit.largest_miss:.4f}",
                ]
                for fit in scaling.fits
            ),
        )
    if scaling.multipliers:
        baseline = scaling.multipliers[0].baseline
        yield _tag(
            "p",
            f"The compute multiplier: how many times C {baseline} needs to reach the loss that a scheme has at C. "
            "It depends on C when the exponents differ, so it is given at the ends and the middle of the scheme's "
            f"range. It is an extrapolation where {baseline} would need a compute outside its own measured range.",
        )
        yield _table(
            ["Scheme", "At C", "Multiplier", f"{baseline} needs C", "Basis"],
            (
                [
                    each.scheme,
                    f"{each.compute:.3g}",
                    f"{each.multiplier:.2f}\N{MULTIPLICATION SIGN}",
                    f"{each.multiplier * each.compute:.3g}",
                    "extrapolation" if each.extrapolated else "within range",
                ]
                for each in scaling.multipliers
            ),
        )


def _depth_sections(experiments: Sequence[Experiment], by_size: dict[str, list[Picture]]) -> Iterable[str]:
    if not by_size:
        yield _tag("p", "No run has a row in diagnostics.jsonl.")
        return
    yield _tag("p", "Each experiment's last diagnosed step, averaged over the runs that reached it.")
    lacking = [each.title for each in experiments if not any(run.diagnostics for run in each.runs)]
    yield _notes([f"No diagnostics: {'; '.join(lacking)}."] if lacking else [])
    for number, (size, pictures) in enumerate(by_size.items(), start=1):
        figures = "\n".join(map(_figure, pictures))
        start = "<details open>" if number == len(by_size) else "<details>"
        yield f"{start}{_tag('summary', size)}{figures}</details>" if size else figures


def _settings_table(experiments: Sequence[Experiment]) -> str:
    keys = list(dict.fromkeys(key for each in experiments for key, _ in each.settings))
    rows = ([f"#{each.number}", *(dict(each.settings).get(key, _ABSENT) for key in keys)] for each in experiments)
    return _table(["Experiment", *keys], rows)


def _runs_table(experiments: Sequence[Experiment]) -> str:
    def loss(run: Run, metric: str) -> str:
        value = run.final(metric) if run.finished else None
        return _ABSENT if value is None else "not finite" if math.isnan(value) else f"{value:.4f}"

    rows = (
        [
            run.name,
            f"#{each.number}",
            run.config.get("run.seed", _ABSENT),
            run.state,
            f"{run.step} of {run.config.get('train.steps', _ABSENT)}",
            *(loss(run, metric) for metric in LOSSES),
        ]
        for each in experiments
        for run in each.runs
    )
    return _table(["Run", "Experiment", "Seed", "State", "Step", "Final validation", "Final training"], rows)


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["".join(_tag("th", name) for name in header), *("".join(_tag("td", c) for c in row) for row in rows)]
    return '<div class="table"><table>\n' + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table></div>"


def _notes(notes: Sequence[str]) -> str:
    return f"<ul>{''.join(_tag('li', note) for note in notes)}</ul>" if notes else ""


def _figure(picture: Picture) -> str:
    source = "data:image/png;base64," + base64.b64encode(picture.png).decode()
    caption = _tag("figcaption", f"{picture.caption} ({picture.file_name})")
    return f'<figure><img alt="{html.escape(picture.caption)}" src="{source}">{caption}</figure>'


def _tag(name: str, text: object) -> str:
    readable = str(text).encode(errors="replace").decode()  # a folder's name need not be valid Unicode
    return f"<{name}>{html.escape(readable)}</{name}>"
