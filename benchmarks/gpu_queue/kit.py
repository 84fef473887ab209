"""What a machine without a network needs, in one folder: wheels and real text."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import invalidate_caches, metadata
from importlib.util import find_spec
from pathlib import Path

from attnres_parallel.runtime.errors import require
from attnres_parallel.runtime.requirements import require_torch
from benchmarks.gpu_queue.results import ROOT

MOST_BYTES = 56 * 2**20  # with the checkout, under 64 MiB
TEXTS = ("train", "validation")

# What an image for PyTorch may lack. The versions are those of constraints.txt, where it has them.
REQUIRED = (
    "megatron-core hydra-core omegaconf antlr4-python3-runtime backports.zstd fla-core psutil "
    "pydantic pydantic-core annotated-types typing-inspection "
    "tabulate tqdm pytest pytest-timeout pytest-xdist execnet iniconfig pluggy pygments"
)
OPTIONAL = [
    "torchtitan==0.2.2 torchdata==0.11.0 tyro==1.0.17 typeguard==4.7.0 docstring-parser==0.18.0 "
    "datasets dill multiprocess",
    "liger-kernel==0.8.7 flash-attn-res==0.1.12 fast-attnres==2.1.0",
    "deepspeed hjson",
]
_MODULES = ("triton", "safetensors", "numpy", "megatron", "hydra", "backports", "psutil", "pytest_timeout", "xdist")
_WITHOUT_WHEELS = {"antlr4-python3-runtime", "deepspeed"}  # pure Python, so one that is built here works there
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36))]


def prepare(kit: Path, python: str) -> None:
    """For x86-64 Linux with this version of Python."""
    wheels = kit / "wheels"
    shutil.rmtree(wheels, ignore_errors=True)
    write_text(kit / "text")
    require(_fetch(REQUIRED, wheels, python), f"pip could not fetch {REQUIRED}. Run this where it has a network.")
    for packages in OPTIONAL:
        with tempfile.TemporaryDirectory() as folder:
            if _fetch(packages, Path(folder), python) and size_of(kit) + size_of(Path(folder)) <= MOST_BYTES:
                shutil.copytree(folder, wheels, dirs_exist_ok=True)
            else:
                print(f"Left out, since they are not to be had or do not fit: {packages}")


def write_text(folder: Path) -> None:
    """Once, so that every piece trains on the same text."""
    from backports import zstd

    from benchmarks.evidence.corpus import write_corpus

    if all((folder / f"{name}.jsonl.zst").exists() for name in TEXTS):
        return
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(*(Path(scratch, name) for name in TEXTS))
        for name in TEXTS:
            (folder / f"{name}.jsonl.zst").write_bytes(zstd.compress(Path(scratch, name).read_bytes(), level=9))


def provide_text(kit: Path, folder: Path) -> None:
    """Token files of the kit's text, or without a kit of this machine's own Python source."""
    source = kit / "text" if (kit / "text").exists() else folder
    write_text(source)
    for name in TEXTS:
        if not (folder / f"{name}.idx").exists():
            words = ["prepare", str(source / f"{name}.jsonl.zst"), "--out", str(folder / name)]
            subprocess.run([sys.executable, "-m", "attnres_train", *words], check=True)


def provide_packages(kit: Path, site: Path) -> None:
    """For this process and those that it starts. Nothing is installed into the machine's Python."""
    require_torch()
    paths = [str(ROOT), str(ROOT / "parallel"), str(site), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    sys.path.append(str(site))
    unpack_wheels(kit, site)
    invalidate_caches()
    missing = ", ".join(module for module in _MODULES if not find_spec(module))
    way_out = f"Install that, or run `make gpu-kit` where there is a network and copy its folder to {kit}."
    require(not missing, f"{sys.executable} cannot import {missing}. {way_out}")


def unpack_wheels(kit: Path, site: Path) -> None:
    """Only those that this Python lacks. `site` must be on its path already, so that none is unpacked twice."""
    installed = {_normalised(package.name or "") for package in metadata.distributions()}
    major, minor = sys.version_info[:2]
    for wheel in sorted(kit.glob("wheels/*.whl")):
        name, *_, abi, _ = wheel.stem.split("-")
        if _normalised(name) not in installed:
            require(
                abi in (f"cp{major}{minor}", "abi3", "none"),
                f"{wheel} is for another Python. Prepare the kit with --python {major}.{minor}",
            )
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _fetch(packages: str, folder: Path, python: str) -> bool:
    common = ["--quiet", "--no-deps", "--constraint", str(ROOT / "constraints.txt")]
    target = ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={each}" for each in _PLATFORMS)]
    commands = [["download", *common, *target, f"--dest={folder}", *sorted(set(packages.split()) - _WITHOUT_WHEELS)]]
    if built := _WITHOUT_WHEELS.intersection(packages.split()):
        commands.append(["wheel", *common, f"--wheel-dir={folder}", *sorted(built)])
    return all(subprocess.run([sys.executable, "-m", "pip", *words]).returncode == 0 for words in commands)


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
