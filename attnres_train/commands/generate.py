"""Continue prompts with a trained model.

With one --prompt, stdout gets only the continuation. For a model that does not
fit one GPU, launch it with torchrun.

examples:
  attnres generate runs/first --prompt 'def ' --max-tokens 100 --temperature 0
  attnres generate runs/tuned --chat --prompt 'What is 2 + 2?'
  attnres generate runs/first --prompt-file prompts.jsonl --top-p 0.9

In the manual: docs/evaluate.md
"""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING

from attnres_parallel.runtime.errors import InputError, RunError, require
from attnres_parallel.runtime.world import launcher_rank
from attnres_train.commands.model_flags import add_model_arguments, count, reserved_stdout
from attnres_train.files.text import as_text
from attnres_train.inference.limits import BATCH
from attnres_train.inference.prompts import Prompt, encode_prompts

if TYPE_CHECKING:
    from attnres_train.inference.generation import Generator, Request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="the text to continue; if repeated, the output is JSON lines",
    )
    parser.add_argument(
        "--prompt-file", metavar="FILE", help='lines with a "prompt" or "messages"; the output is JSON lines'
    )
    parser.add_argument(
        "--chat", action="store_true", help="put each prompt into the chat template, as a user's message"
    )
    parser.add_argument(
        "--max-tokens", type=count, default=256, metavar="N", help="for each prompt (default: %(default)s)"
    )
    parser.add_argument("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    parser.add_argument("--top-k", type=count, metavar="K", help="sample among the K likeliest tokens")
    parser.add_argument(
        "--top-p", type=float, default=1.0, metavar="P", help="sample among the likeliest tokens that add up to P"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for sampling (default: 0)")
    add_model_arguments(parser, batch_default=str(BATCH))


def run(args: argparse.Namespace) -> None:
    require(0 <= args.temperature < math.inf, f"--temperature {args.temperature} must be 0 or a positive number.")
    require(0 < args.top_p <= 1, f"--top-p {args.top_p} must be above 0, and at most 1.")
    require(
        bool(args.prompt) != (args.prompt_file is not None),
        "Give either --prompt TEXT or --prompt-file FILE. An empty TEXT begins a new document.",
    )
    prompts = [Prompt(_as_text(text, "--prompt"), {}, "--prompt") for text in args.prompt]
    prompts = prompts or _read_prompts(args.prompt_file)

    with reserved_stdout() as write:
        from attnres_train.huggingface.opened import open_model
        from attnres_train.monitor.console import start_logging

        start_logging(launcher_rank(), sys.stderr)
        trained = open_model(args.run)
        tokenizer = trained.tokenizer(args.tokenizer)

        from attnres_train.inference.generation import Generator, Request
        from attnres_train.inference.launch import for_this_machine, join_ranks
        from attnres_train.inference.model import Model
        from attnres_train.inference.sampling import Sampling

        sampling = Sampling(args.temperature, args.top_k, args.top_p, args.seed)
        tokenizer, encoded = encode_prompts(prompts, tokenizer, args.chat)
        requests = [Request(ids, args.max_tokens, number, sampling) for number, ids in enumerate(encoded)]
        config = for_this_machine(trained.config, args.device, args.dtype)
        with join_ranks(config, args.tp, args.timeout) as groups:
            model, _ = Model.load(trained, config, groups)
            generator = Generator(model, tokenizer, args.chunk)
            if len(args.prompt) == 1:
                _stream(generator, requests, write)
            else:
                _write_lines(generator, requests, prompts, args.batch or BATCH, write)


def _stream(generator: Generator, requests: list[Request], write: Callable[[str], None]) -> None:
    from attnres_train.inference.model import DivergedError

    groups = generator.model.groups
    shown = 0
    steps = generator.stream(requests) if groups.data_rank == 0 else iter(())
    failure = None
    try:
        for (continuation,) in steps:
            if groups.rank == 0:
                write(continuation.text[shown:])
            shown = len(continuation.text)
    except RunError as error:
        failure = error
        # If only the reader has gone, the other ranks still expect this one in their collectives.
        with suppress(DivergedError):
            for _ in steps if groups.tp.size() > 1 else ():
                pass
    if groups.rank == 0 and sys.stderr.isatty():
        print(file=sys.stderr)  # for the shell's prompt
    groups.control.raise_any(failure)


def _write_lines(
    generator: Generator, requests: list[Request], prompts: Sequence[Prompt], batch: int, write: Callable[[str], None]
) -> None:
    from attnres_train.inference.launch import batched, copies, share

    groups = generator.model.groups
    for round_ in batched(requests, batch * copies(groups)):
        batches = share(groups, batched(round_, batch), generator.complete)
        with groups.control.error_guard():
            for request, done in zip(
                round_, (done for batch_results in batches for done in batch_results), strict=False
            ):
                line = {"prompt": prompts[request.number].content, "continuation": done.text}
                write(json.dumps(line | {"tokens": len(done.ids), "ending": done.ending}) + "\n")


def _read_prompts(name: str) -> list[Prompt]:
    try:
        with Path(expanduser(name)).open("rb") as file:
            lines = as_text(file, errors="surrogateescape").read().split("\n")
    except OSError as error:
        raise InputError(f"Cannot read --prompt-file {name}: {error.strerror}.") from None
    except UnicodeError as error:
        raise InputError(f"Cannot read --prompt-file {name}: {error}. Save it as UTF-8.") from None
    prompts = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                record = json.loads(line.removeprefix("\ufeff").encode())
            except ValueError:
                record = None
            place = f"Line {number} of --prompt-file {name}"
            example = '{"prompt": "Once"}'
            require(isinstance(record, dict), f"{place} must be one JSON object in UTF-8, like {example}.")
            prompt = record.pop("messages" if record.get("messages") else "prompt", None)
            require(
                isinstance(prompt, str | list),
                f'{place} has no text under the key "prompt", and no "messages". Write it like {example}.',
            )
            _as_text(prompt if isinstance(prompt, str) else json.dumps([prompt, record], ensure_ascii=False), place)
            prompts.append(Prompt(prompt, record, place))
    require(prompts, f'--prompt-file {name} is empty. Give it lines like {{"prompt": "Once upon"}}.')
    return prompts


def _as_text(prompt: str, place: str) -> str:
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place} is not valid Unicode at character {error.start + 1}. Give it as UTF-8.") from None
    return prompt
