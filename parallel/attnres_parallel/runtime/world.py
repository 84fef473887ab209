"""Joining the job that a launcher started: this process's rank, its device and the default group."""

import gc
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import metadata
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from packaging.version import Version

from attnres_parallel.runtime.driver import why_gpus_are_unusable
from attnres_parallel.runtime.errors import InputError, RunError, SettingError, require

if TYPE_CHECKING:
    import torch

DeviceChoice = Literal["auto", "cuda", "cpu"]


def world_size() -> int:
    return _launcher_number("WORLD_SIZE", 1)


def launcher_rank() -> int:
    """Before the ranks have met."""
    return _launcher_number("RANK", 0) if world_size() > 1 else 0


def node_ranks() -> int:
    """Reads torchrun's variable, or else that of DeepSpeed's launcher. 0 if the launcher does not say."""
    return _launcher_number("LOCAL_WORLD_SIZE", _launcher_number("LOCAL_SIZE", 0))


def choose_device(choice: DeviceChoice, share_gpus: bool) -> "torch.device":
    import torch

    if choice == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if reason := why_gpus_are_unusable():
            raise SettingError(
                "This machine has a GPU, but {why}, or set {device}cpu.", why=reason, device="run.device="
            )
        if choice == "auto":
            return torch.device("cpu")
        template = "{device}cuda, but torch {version} sees no GPU. Check the driver, or set {device}cpu."
        raise SettingError(template, device="run.device=", version=torch.__version__)
    gpus = torch.cuda.device_count()
    local_rank = _launcher_number("LOCAL_RANK", 0)
    local_ranks = node_ranks() or local_rank + 1
    if local_ranks > gpus:
        if not share_gpus:
            raise SettingError(
                f"This node runs {local_ranks} ranks on {gpus} GPU(s). "
                "Launch one rank a GPU, or set {share}{device}cpu.",
                share="run.share_gpus=true (slow: for trying out a layout) or ",
                device="run.device=",
            )
        # NCCL refuses two ranks on one device of one host, so each rank poses as a host and uses sockets.
        os.environ.update(NCCL_HOSTID=f"rank{_launcher_number('RANK', 0)}", NCCL_IB_DISABLE="1")
        if local_ranks == world_size():
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return torch.device("cuda", local_rank % gpus)


class Backends(NamedTuple):
    """torch's names for what carries the default group, and for what carries our own groups."""

    default: str
    groups: str


def backends_for(device: "torch.device") -> Backends:
    """From torch 2.15 a group that names the default group's back end is split off the whole world.

    So the default group goes by NCCL's other name there.
    """
    if device.type != "cuda":
        return Backends("gloo", "gloo")
    return Backends("nccl2" if Version(metadata.version("torch")).release >= (2, 15) else "nccl", "nccl")


@contextmanager
def joined(device: "torch.device", seconds: float) -> Iterator[None]:
    """The default process group. A process without a launcher is a job of one rank, on the same code."""
    import torch
    import torch.distributed as dist

    if device.type == "cuda":
        torch.cuda.set_device(device)
        # Otherwise NCCL allocates for each algorithm when it first chooses it, which may be after the memory's peak.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    backend = backends_for(device).default
    if world_size() == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    else:
        missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
        require(
            not missing,
            f"WORLD_SIZE={world_size()} is set, but not {', '.join(missing)}. Launch with torchrun, or unset it.",
        )
        store = _meet(seconds)
        dist.init_process_group(backend, store=store, rank=_launcher_number("RANK", 0), world_size=world_size())
    try:
        yield
    except (InputError, RunError) as error:  # all ranks raise these together
        # NCCL's shutdown waits for the CUDA graphs that captured it, which the traceback would keep alive.
        traceback.clear_frames(error.__traceback__)
        gc.collect()
        dist.destroy_process_group()
        raise
    # After any other error a peer may still be inside a collective, and an orderly shutdown would wait for it.
    dist.destroy_process_group()


def _meet(seconds: float) -> Any:
    """The job's store, once every rank has checked in. Until then no watchdog can name one that is missing."""
    import torch.distributed as dist

    address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    deadline = time.monotonic() + seconds
    patience = f"within run.slow_timeout_seconds={seconds:g}"
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))  # type: ignore[attr-defined]
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            # torchrun's store outlives a restart, and still holds the dead ranks' addresses.
            restart = _launcher_number("TORCHELASTIC_RESTART_COUNT", 0)
            store = dist.PrefixStore(f"restart{restart}", store)  # type: ignore[attr-defined]
        store.append("arrivals", f"{rank} ")
        pause = 0.01
        while missing := sorted(set(range(size)) - set(map(int, store.get("arrivals").split()))):
            if time.monotonic() > deadline:
                raise RunError(
                    f"rank {', '.join(map(str, missing[:16]))} has not joined {patience}. See its node's log."
                )
            time.sleep(pause := min(1.5 * pause, 1.0))
    except dist.DistError as error:
        raise RunError(f"The ranks did not meet at {address} {patience}: {str(error).splitlines()[0]}") from None
    return store


def _launcher_number(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    require(text.isdecimal(), f"The environment has {name}={text!r}, which is no count. Unset or correct it.")
    return int(text)
