"""`attnres generate`, its sampling, and its text."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tokenizers
import torch

from attnres_train.checkpoint import folder
from attnres_train.checkpoint.trained import Trained
from attnres_train.commands.main import main
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.data.tokenizer import Tokenizer
from attnres_train.inference import launch
from attnres_train.inference.generation import Request, Transcript
from attnres_train.inference.model import Model
from attnres_train.inference.sampling import Sampling
from ranks import exit_codes, run_command, run_ranks, started_command
from trained_run import commands, logits_of, outcomes_of

TEXT = "naïve 日本語 🙂 words, and more words"
PROMPTS = ["def wrap(text, ", "", "日本", "    return"]


def greedy_by_the_training_forward(run):
    with logits_of(run) as logits:
        continuations = []
        for prompt in PROMPTS:
            ids = list(prompt.encode()) or [256]
            for _ in range(8):
                ids.append(int(logits(ids)[-1, :257].argmax()))
            continuations.append(bytes(ids[-8:]).decode(errors="replace"))
    return continuations


def continuations_in(outcome):
    assert outcome.code == 0, outcome
    return [json.loads(line)["continuation"] for line in outcome.stdout.splitlines()]


def test_continuations_depend_on_neither_batch_nor_chunk_nor_layout(trained_run, tmp_path):
    (file := tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n\n" for p in PROMPTS))
    common = ["generate", trained_run, "--max-tokens", 8]
    greedy, sampled = ([*common, "--prompt-file", file, "--temperature", value] for value in (0, 0.8))
    (expected,) = run_ranks(1, greedy_by_the_training_forward, trained_run)
    assert len(set(expected)) > 1

    alone, error_guard, cut, top_1, drawn, drawn_apart, reseeded, twice, narrow = commands(
        [*common, "--prompt", PROMPTS[0], "--temperature", 0],
        greedy,
        [*greedy, "--batch", 3, "--chunk", 4],
        [*sampled, "--top-k", 1],
        sampled,
        [*sampled, "--batch", 1],
        [*sampled, "--seed", 1],
        [*common, "--prompt", "a", "--prompt", "a"],
        [*greedy, "--dtype", "bfloat16"],
    )
    assert alone == (0, expected[0], "")
    assert continuations_in(error_guard) == continuations_in(cut) == continuations_in(top_1) == expected
    line = {"prompt": PROMPTS[2], "continuation": expected[2], "tokens": 8, "ending": "max_tokens"}
    assert json.loads(error_guard.stdout.splitlines()[2]) == line
    assert expected != continuations_in(drawn) == continuations_in(drawn_apart) != continuations_in(reseeded)
    assert len(set(continuations_in(twice))) == 2
    assert [text[0] for text in continuations_in(narrow)] == [text[0] for text in expected]

    # Two key heads let two ranks split the model, so four hold two copies, which get three prompts and one.
    first, *others = run_command(4, *sampled, "--batch", 3)
    assert continuations_in(first) == continuations_in(drawn)
    assert others == [(0, "", "")] * 3


def chatter():
    """As NCCL does when it starts."""
    make_groups = launch.make_groups
    launch.make_groups = lambda *arguments: os.write(1, b"banner") and make_groups(*arguments)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def test_stdout_holds_only_the_continuation(trained_run, tmp_path):
    words = ["generate", trained_run, "--prompt", PROMPTS[0], "--max-tokens", 5]
    with started_command(2, words, tmp_path, before=chatter) as processes:
        assert exit_codes(processes) == [0, 0]
    (expected,) = commands(words)
    assert expected.stdout
    assert [(tmp_path / f"{rank}.log").read_text() for rank in range(2)] == [expected.stdout, ""]


def close_the_reader():
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)


def test_a_reader_that_leaves_ends_all_ranks(trained_run, tmp_path):
    words = ["generate", trained_run, "--prompt", PROMPTS[0], "--max-tokens", 3, "--temperature", 0]
    with started_command(2, words, tmp_path, before=close_the_reader) as processes:
        assert exit_codes(processes) == [1, 1]
    assert (tmp_path / "1.log").read_text() == "attnres generate: error: Cannot write to stdout: Broken pipe.\n"


def save_and_prune(run, step):
    """As a run with checkpoint.keep=1."""
    old = Trained.at(str(run))
    new = old.path.rename(old.path.with_name(f"step_{step:08d}"))
    replace(old.manifest, progress=replace(old.manifest.progress, step=step)).write(new)


def while_it_trains(run):
    steps, make_groups, read_shards = itertools.count(9), launch.make_groups, folder.read_shards
    both = [["generate", run, "--prompt", "a", "--max-tokens", 1], ["eval", run, "--limit", 1, "--json"]]
    launch.make_groups = lambda *arguments: save_and_prune(run, next(steps)) or make_groups(*arguments)
    outcomes = outcomes_of(both)
    folder.read_shards = lambda *arguments: save_and_prune(run, next(steps)) or read_shards(*arguments)
    return outcomes + outcomes_of(both[:1])


def test_the_run_may_replace_its_checkpoint_while_a_command_starts(trained_run, tmp_path):
    shutil.copytree(Trained.at(str(trained_run)).path, tmp_path / "step_00000008")
    ((generated, evaluated, too_late),) = run_ranks(1, while_it_trains, tmp_path)
    assert (generated.code, evaluated.code, too_late.code) == (0, 0, 1)
    assert json.loads(evaluated.stdout).items() >= {"checkpoint": str(tmp_path / "step_00000010"), "step": 10}.items()
    assert "step_00000011 was deleted while" in too_late.stderr


def bias_logits(biases):
    logits = Model.logits
    Model.logits = lambda *arguments: logits(*arguments).index_fill(1, torch.tensor(biases[0]), biases[1])


@pytest.mark.parametrize(
    ("biases", "code", "printed"),
    [
        (([256, *range(257, 264)], 1e9), 0, '"continuation": "", "tokens": 0, "ending": "end_of_document"'),
        (([65], torch.nan), 1, "not finite"),
    ],
)
def test_padding_ids_are_never_sampled_and_nan_is_an_error(trained_run, biases, code, printed):
    (outcome,) = run_command(1, "generate", trained_run, *["--prompt", "a"] * 8, before=partial(bias_logits, biases))
    assert outcome.code == code
    assert (outcome.stdout + outcome.stderr).count(printed) == (1 if code else 8)


def test_bad_input(trained_run, tmp_path, capsys):
    damaged = shutil.copytree(Trained.at(str(trained_run)).path, tmp_path / "damaged")
    (weights := damaged / "rank_00001.safetensors").write_bytes(weights.read_bytes()[:-100])
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"text": "b"}')
    (tmp_path / "plain.txt").write_text("\nOnce upon")
    (tmp_path / "empty.jsonl").write_text("\n")
    good = [trained_run, "--prompt", "a"]
    cases = {
        "holds no checkpoint": [tmp_path, "--prompt", "a"],
        "is no folder": [tmp_path / "missing", "--prompt", "a"],
        "rank_00001.safetensors cannot be read": [damaged, "--prompt", "a"],
        "Give either --prompt": [trained_run],
        'bad.jsonl has no text under the key "prompt"': [trained_run, "--prompt-file", tmp_path / "bad.jsonl"],
        "Line 2 of --prompt-file": [trained_run, "--prompt-file", tmp_path / "plain.txt"],
        "is empty": [trained_run, "--prompt-file", tmp_path / "empty.jsonl"],
        "Cannot read --prompt-file": [trained_run, "--prompt-file", tmp_path],
        "not valid Unicode at character 2": [trained_run, "--prompt", "a\udcff"],
        "--temperature nan": [*good, "--temperature", "nan"],
        "--top-p 0.0": [*good, "--top-p", 0],
        "Choose from 1, or launch more ranks": [*good, "--tp", 2],
        "--tokenizer ./none: no such": [*good, "--tokenizer", "./none"],
    } | (
        {}
        if torch.cuda.is_available()
        else {"sees no GPU. Check the driver, or set --device cpu": [*good, "--device", "cuda"]}
    )
    outcomes = commands(*(["generate", *words] for words in cases.values()))
    for message, outcome in zip(cases, outcomes, strict=True):
        assert outcome[:2] == (2, "") and message in outcome.stderr, outcome
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "run", "--prompt", "a", "--max-tokens", "0"])
    assert "--max-tokens: '0' must be" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sampling", "shares"),
    [
        (Sampling(0), [0, 1, 0, 0]),
        (Sampling(1e-320), [0, 1, 0, 0]),
        (Sampling(1), [1, 4, 2, 3]),
        (Sampling(0.5), [1, 16, 4, 9]),
        (Sampling(1, top_k=2), [0, 4, 0, 3]),
        (Sampling(1, top_k=99, top_p=0.75), [0, 4, 2, 3]),
        (Sampling(1, top_k=3, top_p=0.75), [0, 4, 0, 3]),
        (Sampling(1, top_p=1e-9), [0, 1, 0, 0]),
    ],
)
def test_even_draws_give_each_token_its_share(sampling, shares):
    draws = 10 * sum(shares)
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(draws, -1)
    counts = Counter(sampling.choose(logits, [(i + 0.5) / draws for i in range(draws)]).tolist())
    assert [counts[token] for token in range(4)] == [10 * share for share in shares]


def tokenizer_of(kind):
    if kind == "bytes":
        return load_tokenizer("bytes")
    if kind == "byte-level":
        backend = tokenizers.ByteLevelBPETokenizer()
        backend.train_from_iterator(
            [TEXT], vocab_size=275, min_frequency=1, special_tokens=["</s>"], show_progress=False
        )
    else:  # as SentencePiece: a mark for the space, and bytes for unknown characters
        pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"wordsanï", "▁w"]
        model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "w")], byte_fallback=True)
        backend, steps = tokenizers.Tokenizer(model), tokenizers.decoders
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        backend.decoder = steps.Sequence(
            [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
        )
    return Tokenizer(kind, backend.get_vocab_size(), 0, tokenizers.Tokenizer.from_str(backend.to_str()))


@pytest.mark.parametrize("kind", ["bytes", "byte-level", "sentencepiece"])
def test_text_streams_in_whole_characters_and_tokens_know_their_bytes(kind):
    tokenizer = tokenizer_of(kind)
    ids, prompt = tokenizer.ids_of(TEXT), tokenizer.ids_of("naïve")
    rest = ids[len(prompt) :]
    assert tokenizer.text_bytes(np.zeros(len(rest) + 1) - 1, np.array([*rest, tokenizer.eod_id])) == len(
        TEXT.removeprefix("naïve").encode()
    )

    def texts(tokens, max_tokens=99, stops=()):
        transcript = Transcript(Request(prompt, max_tokens, 0, Sampling(), stops), tokenizer)
        return [transcript.add(token) or transcript.continuation.text for token in tokens], transcript.continuation

    seen, whole = texts([*rest, tokenizer.eod_id, *rest])
    assert ("naïve" + whole.text, whole.ids, whole.ending) == (TEXT, rest, "end_of_document")
    assert all(whole.text.startswith(text) for text in seen) and len(set(seen)) > 8
    stopped = texts(rest, stops=("🙂 w",))[1]
    assert stopped.ending == "stop" and "🙂 w" in stopped.text and "more" not in stopped.text
    inside = next(n for n in range(1, len(rest)) if tokenizer.decode(rest[:n]).endswith("\ufffd"))
    assert texts(rest, max_tokens=inside)[1].text.endswith("\ufffd")


def test_an_ascii_locale_takes_and_gives_utf_8(trained_run):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    script = (
        "import sys; from attnres_train.commands import generate, main; "
        "generate._stream = lambda _, requests, write: write(bytes(requests[0].prompt).decode()); sys.exit(main.main())"
    )
    command = [sys.executable, "-c", script, "generate", trained_run, "--prompt", "é残差"]
    assert subprocess.run(command, env=environment, capture_output=True, timeout=120).stdout.decode() == "é残差"
