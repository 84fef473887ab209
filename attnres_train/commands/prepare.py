"""Tokenize text, JSONL or Parquet for training.

A document is a line of a JSONL file, a row of a Parquet or Arrow file, or the
whole of any other file. Of a chat, or a prompt with its answer, only the answers
are scored. Text and JSONL may be compressed (.gz, .zst). The output is a Megatron
dataset: train on it with 'data.paths=[PREFIX]'.

examples:
  attnres prepare notes/ --out data/notes
  attnres prepare 'web/*.jsonl' --out data/web --tokenizer openai-community/gpt2

In the manual: docs/data.md
"""

import argparse
import os
import signal
import sys

from attnres_parallel.runtime.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, a folder or a quoted glob")
    parser.add_argument(
        "--out",
        required=True,
        metavar="PREFIX",
        help="writes PREFIX.bin, .idx and .meta.json, and other files that begin with PREFIX",
    )
    parser.add_argument(
        "--tokenizer",
        default="bytes",
        metavar="NAME_OR_PATH",
        help="bytes (the default), a Hugging Face name, a folder, or a file such as tokenizer.json",
    )
    parser.add_argument(
        "--text-key", default="text", metavar="KEY", help="the JSONL key or Parquet column (default: text)"
    )
    parser.add_argument(
        "--ignore-key",
        action="append",
        default=[],
        metavar="KEY",
        help="leave this key of chats or of their messages out, instead of stopping; may be repeated",
    )
    parser.add_argument(
        "--join-splits", action="store_true", help="let the inputs hold a training split and held-out ones"
    )
    parser.add_argument(
        "--workers",
        type=int,
        default=_usable_cores(),
        metavar="N",
        help="tokenizing processes; the output is the same for any number (default: the usable cores)",
    )

    parser.add_argument(
        "--skip-bad-records", action="store_true", help="leave out and count broken lines and rows, instead of stopping"
    )
    parser.add_argument(
        "--allow-lost-text",
        action="store_true",
        help="go on, and count, where the tokenizer has no token for some text",
    )


def run(args: argparse.Namespace) -> None:
    from attnres_train.prepare.job import prepare

    require(args.workers >= 1, f"--workers is {args.workers}, but must be at least 1.")
    if "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0":
        print(f"rank {os.environ['RANK']}: only rank 0 prepares data", file=sys.stderr)
        return
    # A scheduler's SIGTERM should remove the unfinished files, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    prepare(
        args.inputs,
        args.out,
        tokenizer_name=args.tokenizer,
        text_key=args.text_key,
        workers=args.workers,
        skip_bad_records=args.skip_bad_records,
        allow_lost_text=args.allow_lost_text,
        ignored_keys=args.ignore_key,
        join_splits=args.join_splits,
    )


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
