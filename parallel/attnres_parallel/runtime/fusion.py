"""Chains of memory-bound operations, which torch.compile turns into one kernel each.

Only these small pure functions are compiled. Collectives, the pipeline and the hooks that take gradients stay
eager, so no graph can break, and every layer shares the same few compilations.
"""

import os
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from attnres_parallel.runtime.errors import SettingError

F = TypeVar("F", bound=Callable[..., Any])
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

_VARIANTS = 256  # of one chain; a sweep over models adds some for each
_compiler: Compiler | None = None
_sizes_vary = False


def set_compiler(compiler: Compiler | None, sizes_vary: bool = False) -> None:
    """Sets it for the whole process. With None, each operation of a chain is a kernel of its own.

    Training fixes its sizes, which lets the compiler divide the work by them. Prompts come in all sizes.
    """
    global _compiler, _sizes_vary
    _compiler = compiler
    _sizes_vary = sizes_vary


@contextmanager
def uncompiled() -> Iterator[None]:
    earlier = _compiler, _sizes_vary
    set_compiler(None)
    try:
        yield
    finally:
        set_compiler(*earlier)


def keep_compiled_kernels() -> None:
    """Moves the compilers' caches out of the temporary folder, which a new container or allocation finds empty.

    Each host has its own, since nodes that share a cache corrupt each other's entries. A folder that the user has set
    stays, and so does torch's if the home folder cannot be written.
    """
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = base / "attnres" / "kernels" / socket.gethostname()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Importing torch's compiler writes its default into the environment.
        if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))


def require_compiler(device: torch.device) -> None:
    """Inductor would say so only in the first step, with a long traceback."""
    variable, programs = ("CC", ["gcc", "clang"]) if device.type == "cuda" else ("CXX", ["g++"])
    programs = [os.environ[variable]] if variable in os.environ else programs
    lacking = [programs[0]] * (not any(map(shutil.which, programs)))
    lacking += ["Triton"] * (device.type == "cuda" and not find_spec("triton"))
    if lacking:
        template = "train.compile needs {lacking}, which is not on the path. Install it, or {eager}."
        raise SettingError(template, lacking=lacking[0], eager="set the slower train.compile=false")


@cache
def inductor(chain: Callable[..., Any]) -> Callable[..., Any]:
    # Tuning by the clock would let runs and ranks sum in different orders.
    return torch.compile(chain, fullgraph=True, dynamic=False, options={"deterministic": True})


def fusable(varying_rows: bool = False) -> Callable[[F], F]:
    """Marks a chain, which takes positional arguments. `varying_rows` is for those whose tokens change in number.

    That is declared, not discovered: a recomputed pass must get the same compilation as the first.
    """

    def decorate(chain: F) -> F:
        @wraps(chain)
        def run(*arguments: Any) -> Any:
            if _compiler is None or torch.compiler.is_compiling():
                return chain(*arguments)
            if not torch.is_grad_enabled():
                arguments = tuple(a.detach() if isinstance(a, Tensor) else a for a in arguments)
            if varying_rows or _sizes_vary:
                for argument in arguments:
                    _free_sizes(argument)
            with torch._dynamo.config.patch(recompile_limit=_VARIANTS):
                return _compiler(chain)(*arguments)

        return cast(F, run)

    return decorate


def _free_sizes(argument: Any) -> None:
    """A matrix's width stays fixed, since the kernel's vector loads depend on it."""
    for value in argument if isinstance(argument, list) else [argument]:
        if isinstance(value, Tensor):
            torch._dynamo.maybe_mark_dynamic(value, list(range(max(value.ndim - 1, min(value.ndim, 1)))))
