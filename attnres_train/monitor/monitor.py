"""Reports a run's steps and its end to the console, the run folder and W&B."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from attnres_parallel.runtime.errors import RunError
from attnres_train.checkpoint.progress import Progress
from attnres_train.files.disk import replace_text
from attnres_train.files.last_checkpoint import saved_step
from attnres_train.monitor.alerts import Alerts
from attnres_train.monitor.console import Console
from attnres_train.monitor.run_folder import RunFolder, task_scores, without_nan, write_status
from attnres_train.monitor.tensorboard import TensorBoard
from attnres_train.monitor.wandb_run import WandbRun
from attnres_train.schema.config import to_yaml
from attnres_train.schema.recipe import Recipe

log = logging.getLogger(__name__)


class Monitor:
    """The first rank's logger."""

    def __init__(self, recipe: Recipe, progress: Progress) -> None:
        config = self._config = recipe.config
        self._folder = RunFolder(Path(config.run.dir), to_yaml(config), progress.step)
        write_status(self._folder.path, "running", progress.step)
        if progress.inherited:
            replace_text(self._folder.path / "origin.json", json.dumps(progress.inherited) + "\n")
        self._depth: dict[str, Any] | None = None
        self._train = config.train
        self._recipe = recipe
        self._console = Console(config.train.steps)
        self._wandb = WandbRun(config, self._folder.run_id, self._folder.logged_steps())
        self._tensorboard = TensorBoard(self._folder.path, progress.step + 1) if config.log.tensorboard else None
        self.alerts = Alerts(self._warn)
        self._first_report: tuple[int, float] | None = None
        self._latest: dict[str, float] | None = None

    def report(self, metrics: dict[str, float], layers: dict[str, dict[str, float]]) -> None:
        step = int(metrics["step"])
        if (left := self._seconds_left(step)) is not None:
            metrics["perf/seconds_left"] = left
        with _going_on_regardless():
            self._folder.append("metrics", metrics)
            if layers:
                self._folder.append("layers", {"step": step, **layers})
            write_status(self._folder.path, "running", step)
        figures = _by_layer(layers) | metrics
        self._wandb.log(figures, self._depth)
        if self._tensorboard:
            self._tensorboard.log(step, figures)
        self._depth = None
        self._console.show_step(metrics)
        self._latest = metrics

    def report_depth(self, row: dict[str, Any]) -> None:
        with _going_on_regardless():
            self._folder.append("diagnostics", row)
        self._depth = without_nan(row)  # for the step's row, which follows
        weights = row.get("depth_weights") or []
        self.alerts.check_depth(row["step"], weights, self._config)
        self.alerts.check_saturation(row["step"], weights, row.get("entropy") or [], self._config)

    def lacks_scores_of(self, step: int) -> bool:
        """Only of the run's newest checkpoint, which a fork does not have at first."""
        return saved_step(self._folder.path) == step and step not in self._folder.logged_steps("evals")

    def report_scores(self, row: dict[str, Any]) -> None:
        with _going_on_regardless():
            self._folder.append("evals", row)
        step, scores = row["step"], task_scores(row)
        self._wandb.log({"step": step} | scores, None)
        if self._tensorboard:
            self._tensorboard.log(step, scores)
        shown = (f"{name.removeprefix('eval/')} {value:.4f}" for name, value in scores.items())
        log.info(f"Tasks at step {step}: {' | '.join(shown)}")

    def end(self, step: int, stop_reason: str | None) -> None:
        if step == self._train.steps:
            write_status(self._folder.path, "finished", step)
            last_words = f"Finished at step {step}."
        elif stop_reason:
            write_status(self._folder.path, "stopped", step, stop_reason)
            last_words = f"Stopped at step {step} ({stop_reason}). The same command goes on."
        else:
            write_status(self._folder.path, "stopped", step, f"train.stop_at={self._train.stop_at}")
            last_words = f"Stopped at step {step} (train.stop_at). Without it, the run goes on."
        self._finish(failed=False)
        if self._latest:
            self._console.show_summary(self._latest)
        log.info(last_words)

    def fail(self, step: int, reason: str) -> None:
        with suppress(RunError):  # the disk may be why the run failed, and that first error is the one to show
            write_status(self._folder.path, "failed", step, reason)
        self._finish(failed=True)

    def _finish(self, failed: bool) -> None:
        self._wandb.finish(failed)
        if self._tensorboard:
            self._tensorboard.finish()

    def _seconds_left(self, step: int) -> float | None:
        """The pace counts evaluation and saving, but not the first step, which compiles."""
        done, end = (self._recipe.at(number).tokens_after(number) for number in (step, self._train.last_step))
        now = time.monotonic()
        self._first_report = first, then = self._first_report or (done, now)
        return (now - then) / (done - first) * (end - done) if done > first else None

    def _warn(self, title: str, text: str) -> None:
        log.warning(f"warning: {text}")
        self._wandb.alert(title, text)


def _by_layer(layers: dict[str, dict[str, float]]) -> dict[str, float]:
    """Gives each figure of each layer a name. What stands before the first slash is a section in W&B."""
    return {
        f"{'depth' if name.endswith('_norm') else 'moe'}/{name}/{layer}": value
        for name, values in layers.items()
        for layer, value in values.items()
    }


@contextmanager
def _going_on_regardless() -> Iterator[None]:
    """A lost row is not worth the steps since the last checkpoint. If the fault lasts, the next save ends the run."""
    try:
        yield
    except RunError as error:
        log.warning(f"A row is lost. {error}")
