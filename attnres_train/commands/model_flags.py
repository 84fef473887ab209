"""What `generate` and `eval` share: their flags for running a trained model, and their use of stdout."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import TextIO

from attnres_parallel.runtime.errors import RunError
from attnres_train.inference.limits import CHUNK


def add_model_arguments(parser: argparse.ArgumentParser, batch_default: str) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        help="a run.dir, whose newest checkpoint is used; a checkpoint; or a Hugging Face folder or name",
    )
    add_import_argument(parser)
    group = parser.add_argument_group("running the model")
    group.add_argument("--tokenizer", metavar="NAME_OR_PATH", help="by default, that of the training data")
    group.add_argument("--batch", type=count, metavar="N", help=f"sequences at a time (default: {batch_default})")
    group.add_argument(
        "--chunk", type=count, default=CHUNK, metavar="N", help="prompt tokens in one pass (default: %(default)s)"
    )
    group.add_argument(
        "--tp",
        type=count,
        metavar="N",
        help="under torchrun, the ranks that hold one copy of the model (default: as many as possible)",
    )
    group.add_argument("--device", choices=["auto", "cuda", "cpu"], default="auto", help="auto prefers a GPU")
    group.add_argument("--dtype", choices=["float32", "bfloat16"], help="by default, the run's train.dtype")
    group.add_argument(
        "--timeout",
        type=count,
        metavar="SECONDS",
        help="under torchrun, end the job if no rank advances for this long (default: run.slow_timeout_seconds)",
    )


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="your module with the run's own scheme or sublayers; a run's files alone never cause an import",
    )


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number of at least 1")
    return int(text)


@contextmanager
def reserved_stdout() -> Iterator[Callable[[str], None]]:
    """Gives the only way to write to stdout. What libraries print meanwhile, NCCL and gloo too, goes to stderr."""
    with ExitStack() as stack:
        out = sys.stdout
        if id(out) == id(sys.__stdout__):  # or the caller has redirected it within Python
            out.flush()
            out = os.fdopen(os.dup(1), "w", encoding=out.encoding, errors=out.errors)
            stack.callback(_restore, out)
            os.dup2(2, 1)
        stack.enter_context(redirect_stdout(sys.stderr))

        def write(text: str) -> None:
            try:
                out.write(text)
                out.flush()
            except OSError as error:
                raise RunError(f"Cannot write to stdout: {error.strerror}.") from None

        yield write


def _restore(out: TextIO) -> None:
    os.dup2(out.fileno(), 1)
    with suppress(OSError):  # `write` has reported it
        out.close()
