"""One W&B run for each run folder. It never prompts, and its failures never stop training."""

import io
import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from queue import Full, Queue
from threading import Thread
from typing import Any

from attnres_train.config.secrets import concealed
from attnres_train.config.typed import as_plain
from attnres_train.schema.config import Config

log = logging.getLogger(__name__)

FINISH_SECONDS = 90  # what is not uploaded by then stays on disk for `wandb sync`
_BACKLOG = 10_000  # rows
_ATTEMPTS = {"online": ["online", "offline"], "offline": ["offline"], "disabled": []}  # by mode


class WandbRun:
    """Logs to W&B from a thread, since the client blocks when its service stalls."""

    def __init__(self, config: Config, run_id: str, earlier_steps: Iterable[int] = ()) -> None:
        """`earlier_steps` are those of the rows that the run has logged before this start."""
        self._last_step = reduce(_next_step, earlier_steps, -1)
        self._calls: Queue[Callable[[Any], object] | None] = Queue(_BACKLOG)
        self._has_complained = False
        self._thread: Thread | None = None
        mode: str = config.wandb.mode
        if mode == "online" and os.environ.get("WANDB_MODE") in _ATTEMPTS:
            mode = os.environ["WANDB_MODE"]
        for attempt in _ATTEMPTS[mode]:
            try:
                run = _start(config, run_id, online=attempt == "online")
            except Exception as error:
                log.warning(f"W&B is not {attempt}: {error}")
                continue
            self._thread = Thread(target=self._serve, args=(run,), daemon=True)
            self._thread.start()
            return

    def log(self, metrics: dict[str, float], depth: dict[str, Any] | None) -> None:
        def log_row(run: Any) -> None:
            run.log(metrics | (_depth_panels(depth) if depth else {}), step=max(step, run.step), commit=True)

        step = self._last_step = _next_step(self._last_step, int(metrics["step"]))
        self._submit(log_row)

    def alert(self, title: str, text: str) -> None:
        self._submit(lambda run: run.alert(title, text, "WARN", wait_duration=0))

    def finish(self, failed: bool) -> None:
        if self._thread is None:
            return
        self._submit(lambda run: run.finish(exit_code=int(failed)))
        self._submit(None)
        self._thread.join(FINISH_SECONDS)
        if self._thread.is_alive():
            log.warning("W&B did not finish. The run folder has every row.")
            _abandon_service()

    def _submit(self, call: Callable[[Any], object] | None) -> None:
        try:
            if self._thread:
                self._calls.put_nowait(call)
        except Full:
            self._complain("it has stopped taking rows")

    def _serve(self, run: Any) -> None:
        while call := self._calls.get():
            try:
                call(run)
            except Exception as error:
                self._complain(error)

    def _complain(self, why: object) -> None:
        if not self._has_complained:
            log.warning(f"W&B failed: {why}. Training goes on, and the run folder has every row.")
        self._has_complained = True


def _next_step(last: int, step: int) -> int:
    """W&B's own step, which its pictures go by, is ours. But it cannot go back, so a repeated step takes the next."""
    return max(step, last + 1)


def _abandon_service() -> None:
    """W&B's exit hook would wait for ever. `teardown` takes that hook off first, and may then wait in a thread."""
    import wandb

    thread = Thread(target=wandb.teardown, daemon=True)
    thread.start()
    thread.join(1)


def _depth_panels(row: dict[str, Any]) -> dict[str, Any]:
    import wandb
    from PIL import Image

    from attnres_train.monitor.depth_plots import depth_figures

    panels = {}
    for name, figure in depth_figures(row).items():
        figure.savefig(png := io.BytesIO(), format="png")  # W&B takes a figure only if pyplot is loaded
        panels[f"depth/{name}"] = wandb.Image(Image.open(png), caption=f"step {row['step']}")
    return panels


def _start(config: Config, run_id: str, online: bool) -> Any:
    import wandb

    if online and not wandb.login(prompt=False, verify=False):
        raise PermissionError("there is no login. Run `wandb login`, or set WANDB_API_KEY.")
    with _concealed_command_line():
        run = _init(config, run_id, online)
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    log.info(
        f"W&B: {run.url}"
        if online
        else f"W&B is offline. To upload: wandb sync {shlex.quote(str(Path(run.dir).parents[1]))}/offline-run-*"
    )
    return run


def _init(config: Config, run_id: str, online: bool) -> Any:
    import wandb

    return wandb.init(
        id=run_id,
        mode="online" if online else "offline",
        resume="allow",  # offline too, or `wandb sync` would let each start replace the one before
        project=config.wandb.project or os.environ.get("WANDB_PROJECT") or "attnres",
        entity=config.wandb.entity,
        name=config.wandb.name or os.environ.get("WANDB_NAME") or Path(config.run.dir).resolve().name,
        group=config.wandb.group,  # for these three, the client reads its own variables
        tags=config.wandb.tags or None,
        notes=config.wandb.notes,
        dir=config.run.dir,
        config=as_plain(config),
        allow_val_change=True,
        settings=wandb.Settings(silent=True, console="off", finish_timeout=FINISH_SECONDS * 2 / 3),
    )


@contextmanager
def _concealed_command_line() -> Iterator[None]:
    """W&B records the command line, in which a shell may have expanded a secret."""
    words, sys.argv = sys.argv, concealed(sys.argv)
    try:
        yield
    finally:
        sys.argv = words
