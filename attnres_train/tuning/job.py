"""One start of `attnres tune`, on all of its ranks."""

import json
import logging
import shlex
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from attnres_parallel.runtime.control import Control
from attnres_parallel.runtime.errors import InputError, RunError
from attnres_parallel.runtime.watchdog import Watchdog
from attnres_parallel.runtime.world import joined, node_ranks, world_size
from attnres_train.config import targets
from attnres_train.config.typed import as_plain, build
from attnres_train.monitor.console import describe_model, start_logging
from attnres_train.planning.measured import Measured, StepFit
from attnres_train.planning.stage_keys import PlannedPeriod, periods_of, with_flat_keys
from attnres_train.schema.config import Config, to_yaml
from attnres_train.schema.recipe import Recipe
from attnres_train.training.early_checks import next_step
from attnres_train.training.sources import checked_against_data
from attnres_train.training.stopping import StopRequests
from attnres_train.tuning.bench import Bench, Clock, OutOfTimeError
from attnres_train.tuning.fit import FittedSpeeds, fixed_costs, smallest_model
from attnres_train.tuning.folder import SearchFolder, claimed
from attnres_train.tuning.search import Search
from attnres_train.tuning.setting import Setting
from attnres_train.tuning.supervisor import Supervisor
from attnres_train.tuning.table import outcome_as_text, trials_as_text
from attnres_train.tuning.worker import Failure, Task
from attnres_train.version import __version__

log = logging.getLogger(__name__)

_UNTIMED_SECTIONS = ("log", "eval", "diagnostics", "profile", "checkpoint", "wandb", "callbacks", "history")


class Options(NamedTuple):
    """The command's flags."""

    out: Path
    clock: Clock
    kept: Sequence[str]
    tries_fp8: bool


def tune(config: Config, options: Options, stops: StopRequests) -> None:
    """The first rank's configuration and options count."""
    patience = config.run.slow_timeout_seconds
    with joined(torch.device("cpu"), patience):
        control = Control.among([list(range(world_size()))])
        watchdog = Watchdog(control, patience, "The trials so far are kept, and the same command goes on.")
        with watchdog.guarding():
            start_logging(control.rank)
            supervisor = Supervisor(control, watchdog, stops, patience)
            if control.rank:
                supervisor.follow()
            else:
                with supervisor.leading():
                    checked = checked_against_data(config)
                    with claimed(options.out):
                        _lead(config, checked, options, supervisor)


def _lead(config: Config, checked: Config, options: Options, supervisor: Supervisor) -> None:
    """`checked` is `config` as its data completes it."""
    folder = SearchFolder(options.out, _identity(config))
    log.info(f"{describe_model(config)}\n{options.clock} Measuring GEMMs, memory and links on {world_size()} rank(s)")
    measured, fixed = _measure(checked, supervisor, folder)
    log.info(_describe(measured))
    periods = _periods_to_come(checked)
    given = Setting.given(checked, periods, measured.device)
    bench = Bench(checked, measured, supervisor, folder, options.clock)
    speeds = FittedSpeeds(measured, fixed, bench.taken, max(periods, key=lambda period: period.flops))
    # The written file does not lie beside the user's modules, as theirs does.
    import_paths = tuple(dict.fromkeys([*config.run.import_paths, *targets.folders_of(as_plain(config))]))
    # A phase that brings in chats adds a stage.
    whole = replace(config, run=replace(config.run, import_paths=import_paths), stages=checked.stages)

    def write(setting: Setting) -> None:
        folder.write("config.yaml", to_yaml(setting.applied_to(whole)))
        folder.write("cluster.json", speeds.under(setting).as_json() + "\n")

    search = Search(bench, periods, given, options.kept, options.tries_fp8, speeds.under, write)
    search.start()
    is_complete = False
    with suppress(OutOfTimeError):
        search.improve()
        is_complete = True
    write(search.best)
    log.info(f"\n{trials_as_text(bench.taken, len(periods) > 1)}\n\n{outcome_as_text(search, given, periods)}")
    if not is_complete:
        log.info("The time ended before the search did. The same command again goes on from here.")
    log.info(f"Train with the same launcher and: train -cn {shlex.quote(str(options.out / 'config.yaml'))}")


def _periods_to_come(config: Config) -> list[PlannedPeriod]:
    """A stage that the run has finished keeps its keys: a change there would have no effect, and be refused."""
    periods = periods_of(Recipe(config))
    step = next_step(config)
    coming = [period for period in periods if period.step_ranges[-1].last >= step] or periods
    if len(coming) < len(periods):
        log.info(f"The run in {config.run.dir} has saved step {step - 1}, so the search begins at {coming[0].place}")
    return coming


def _identity(config: Config) -> dict[str, Any]:
    """Returns all that a stored trial depends on, apart from the machines."""
    sections = as_plain(config)
    sections["run"] = {key: sections["run"][key] for key in ("seed", "device")}
    checksums = {
        f"`{name}` section": zlib.crc32(json.dumps(section, sort_keys=True).encode())
        for name, section in sections.items()
        if name not in _UNTIMED_SECTIONS
    }
    job = {"number of ranks": world_size(), "number of ranks on a node": node_ranks() or world_size()}
    return job | {"release of attnres-train": __version__, "release of torch": str(torch.__version__)} | checksums


def _measure(config: Config, supervisor: Supervisor, folder: SearchFolder) -> tuple[Measured, StepFit]:
    """It also finds what the configuration's device refuses, before any trial does."""
    if folder.machines is None:
        smallest = replace(with_flat_keys(smallest_model(), {"train.dtype": config.train.dtype}), run=config.run)
        task = Task("attnres_train.tuning.probes:measure", config, (config, smallest), config.run.slow_timeout_seconds)
        outcome = supervisor.run(task)
        if isinstance(outcome, Failure):
            if outcome.status == "refused":
                raise InputError(outcome.cause)
            raise RunError(f"The machines could not be measured: {outcome.status}: {outcome.cause}\n{outcome.details}")
        measured, steps = outcome.value
        measured, fixed = fixed_costs(measured, smallest, steps)
        folder.machines = {"speeds": as_plain(measured), "fixed": as_plain(fixed)}
        folder.save()
    return build(Measured, folder.machines["speeds"]), build(StepFit, folder.machines["fixed"])


def _describe(measured: Measured) -> str:
    fastest = max(map(max, measured.dense_gemms.flops))
    links = {"within a node": measured.node_link, "between nodes": measured.network_link}
    return (
        f"Each {measured.name}, in {measured.dtype}: GEMMs up to {fastest / 1e12:.3g} "
        f"TFLOP/s, memory {measured.memory_speed / 1e9:,.0f} GB/s"
        + "".join(f", {speed / 1e9:.3g} GB/s {where}" for where, speed in links.items() if speed)
    )
