"""`attnres COMMAND`: argument parsing and exit codes."""

import argparse
import io
import re
import sys
from collections.abc import Sequence

from attnres_parallel.errors import InputError, RunError
from attnres_train.commands import eval, export, generate, plan, prepare, report, train, verify

COMMANDS = {
    "prepare": prepare,
    "train": train,
    "plan": plan,
    "verify": verify,
    "report": report,
    "eval": eval,
    "generate": generate,
    "export": export,
}

# Some launchers add this flag. They all set LOCAL_RANK too, which is what we read.
_LOCAL_RANK_FLAG = re.compile(r"--local[-_]rank=\d+")


def main(argv: Sequence[str] | None = None) -> int:
    words = [word for word in (sys.argv[1:] if argv is None else argv) if not _LOCAL_RANK_FLAG.fullmatch(word)]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale lacks must not end a run
    parser = argparse.ArgumentParser(prog="attnres", description="Pretrain with Attention Residuals.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    name = parser.parse_args(words[:1]).command if not words or words[0] not in COMMANDS else words[0]
    # Only a command's own parser can take flags between its positional arguments.
    args = subparsers.choices[name].parse_intermixed_args(words[1:])
    try:
        COMMANDS[name].run(args)
    except (InputError, RunError) as error:
        sys.stderr.write(f"attnres {name}: error: {error}\n")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        sys.stderr.write(f"attnres {name}: interrupted\n")
        return 1
    return 0
