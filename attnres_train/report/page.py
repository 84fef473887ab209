"""The report as one HTML page that needs no other file. The template escapes all text."""

import math
from base64 import b64encode

import jinja2

from attnres_train.report.comparison import LOSSES, TAIL, Comparison, Gap
from attnres_train.report.experiments import Experiment
from attnres_train.report.pictures import Pictures
from attnres_train.report.runs import Run
from attnres_train.report.scaling import PFLOPS_DAY


def render_page(comparison: Comparison, pictures: Pictures) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    page = templates.get_template("page.html.jinja").render(
        comparison=comparison,
        pictures=pictures,
        loss_name=LOSSES[comparison.metric],
        tail=TAIL,
        pflops_day=PFLOPS_DAY,
        undiagnosed=[
            experiment.title
            for experiment in comparison.experiments
            if not any(run.diagnostics for run in experiment.runs)
        ],
        base64=b64encode,
        **{cell.__name__: cell for cell in (mean_loss, difference, cost, run_loss)},
    )
    return page.encode(errors="replace").decode()  # a folder's name need not be valid Unicode


def mean_loss(experiment: Experiment, metric: str) -> str | None:
    if not (spread := experiment.final(metric)):
        return None
    seeds = len(experiment.finished)
    text = f"{spread.mean:.4f}" + ("" if spread.std is None else f" ± {spread.std:.4f}")
    return text if spread.count == seeds else f"{text} ({spread.count} of {seeds})"


def difference(gap: Gap | None) -> str | None:
    if not gap:
        return None
    return f"{gap.difference:+.4f}" + (" ({:+.4f} to {:+.4f})".format(*gap.interval) if gap.interval else "")


def cost(experiment: Experiment, metric: str, form: str) -> str | None:
    return format(spread.mean, form) if (spread := experiment.final(metric)) else None


def run_loss(run: Run, metric: str) -> str | None:
    value = run.final(metric) if run.finished else None
    return None if value is None else "not finite" if math.isnan(value) else f"{value:.4f}"
