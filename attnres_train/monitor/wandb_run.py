"""One W&B run for each run folder. It never prompts, and its failures never stop training."""

import io
import logging
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from attnres_train.config.schema import Config
from attnres_train.config.typed import as_plain

log = logging.getLogger(__name__)

_UPLOAD_SECONDS = 60  # at the end; what is left stays on disk for `wandb sync`


class WandbRun:
    def __init__(self, config: Config, run_id: str) -> None:
        self._run: Any = None
        self._has_complained = False
        mode = config.wandb.mode
        if mode == "online" and os.environ.get("WANDB_MODE") in ("offline", "disabled"):
            mode = "offline" if os.environ["WANDB_MODE"] == "offline" else "disabled"
        for attempt in {"online": ["online", "offline"], "offline": ["offline"], "disabled": []}[mode]:
            try:
                self._run = _start(config, run_id, online=attempt == "online")
                return
            except Exception as error:
                log.warning(f"W&B is not {attempt}: {error}")

    def log(self, metrics: dict[str, float]) -> None:
        self._send(lambda: metrics)

    def log_depth(self, row: dict[str, Any]) -> None:
        self._send(lambda: _depth_panels(row))

    def finish(self, failed: bool) -> None:
        try:
            if self._run:
                self._run.finish(exit_code=int(failed))
        except Exception as error:
            log.warning(f"W&B did not finish: {error}")

    def _send(self, make_row: Callable[[], dict[str, Any]]) -> None:
        try:
            if self._run:
                self._run.log(make_row())
        except Exception as error:
            if not self._has_complained:
                log.warning(f"W&B failed: {error}. Training goes on, and the run folder has every row.")
            self._has_complained = True


def _depth_panels(row: dict[str, Any]) -> dict[str, Any]:
    import wandb
    from PIL import Image

    from attnres_train.report.depth_plots import depth_figures

    panels = {"step": row["step"]}
    for name, figure in depth_figures(row).items():
        figure.savefig(png := io.BytesIO(), format="png")  # W&B takes a figure only if pyplot is loaded
        panels[f"depth/{name}"] = wandb.Image(Image.open(png))
    return panels


def _start(config: Config, run_id: str, online: bool) -> Any:
    import wandb

    if online and not wandb.login(prompt=False, verify=False):
        raise PermissionError("there is no login. Run `wandb login`, or set WANDB_API_KEY.")
    run = wandb.init(
        id=run_id,
        mode="online" if online else "offline",
        resume="allow" if online else None,
        project=config.wandb.project,
        entity=config.wandb.entity,
        name=config.wandb.name or Path(config.run.dir).resolve().name,
        dir=config.run.dir,
        config=as_plain(config),
        allow_val_change=True,
        settings=wandb.Settings(silent=True, console="off", finish_timeout=_UPLOAD_SECONDS),
    )
    # W&B's own step may never go back, but ours does after a restart.
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    log.info(
        f"W&B: {run.url}"
        if online
        else f"W&B is offline. To upload: wandb sync {shlex.quote(str(Path(run.dir).parents[1]))}/offline-run-*"
    )
    return run
