"""`attnres COMMAND`: argument parsing and exit codes."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence

from attnres_parallel.runtime.driver import give_streams_their_own_queues
from attnres_parallel.runtime.errors import InputError, RunError, is_out_of_memory
from attnres_train.commands import average, eval, export, generate, plan, prepare, report, study, train, tune, verify
from attnres_train.config import targets
from attnres_train.version import __version__

COMMANDS = {
    "prepare": prepare,
    "train": train,
    "study": study,
    "plan": plan,
    "tune": tune,
    "verify": verify,
    "report": report,
    "eval": eval,
    "generate": generate,
    "export": export,
    "average": average,
}

_DESCRIPTION = """\
Pretrain mixture-of-experts language models with Attention Residuals.

a first run, which needs no GPU:
  attnres prepare notes/ --out data/notes
  attnres train 'data.paths=[data/notes]' run.dir=runs/first
  attnres generate runs/first --prompt 'Once upon'

`attnres COMMAND --help` explains a command. To run one on several GPUs, put
`torchrun ... -m attnres_train` in place of `attnres`.

In the manual: docs/guide.md
"""

# Some launchers add this flag. They all set LOCAL_RANK too, which is what we read.
_LOCAL_RANK_FLAG = re.compile(r"--local[-_]rank=\d+")


def parse(words: Sequence[str]) -> tuple[str, argparse.Namespace]:
    """Returns the command's name and its arguments."""
    as_written = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(prog="attnres", description=_DESCRIPTION, formatter_class=as_written)
    parser.add_argument("--version", action="version", version=f"attnres-train {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND", title="commands")
    for name, command in COMMANDS.items():
        text = command.__doc__ or ""
        command.add_arguments(
            subparsers.add_parser(name, help=text.partition("\n")[0], description=text, formatter_class=as_written)
        )
    if not words:
        parser.exit(2, parser.format_help())
    name = words[0] if words[0] in COMMANDS else parser.parse_args(words[:1]).command
    # Only a command's own parser can take flags between its positional arguments.
    return name, subparsers.choices[name].parse_intermixed_args(words[1:])


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None and sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        # Under that locale torch cannot even read its own files.
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    words = [word for word in (sys.argv[1:] if argv is None else argv) if not _LOCAL_RANK_FLAG.fullmatch(word)]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks must not end a run
    give_streams_their_own_queues()
    name, args = parse(words)
    targets.allow(getattr(args, "modules", ()))
    try:
        COMMANDS[name].run(args)
    except (InputError, RunError) as error:
        sys.stderr.write(f"attnres {name}: error: {error}\n")
        return 2 if isinstance(error, InputError) else 1
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        sys.stderr.write(
            f"attnres {name}: error: out of memory: {str(error).splitlines()[0]}\nLower train.micro_batch or "
            "train.seq_len, set train.recompute=full, or find a layout that fits with `attnres plan --best 5`.\n"
        )
        return 1
    except KeyboardInterrupt:
        sys.stderr.write(f"attnres {name}: interrupted\n")
        return 1
    return 0
