"""An epoch repeats no token and nothing held out is trained on, on corpora whose tokens are all distinct."""

import json
import os
import random
import shutil
from dataclasses import asdict
from functools import partial
from itertools import islice

import numpy as np
import pytest
from test_data import read_all, write_with_megatron

from attnres_parallel.runtime.errors import InputError
from attnres_train.data.config import DataConfig
from attnres_train.data.metadata import Metadata
from attnres_train.data.position import DataPosition
from attnres_train.loading import load_config
from attnres_train.schema.config import to_yaml
from attnres_train.schema.history import with_history
from attnres_train.schema.recipe import Recipe, with_keys
from attnres_train.training.engine import Engine
from attnres_train.training.sources import checked_against_data, loader_for, open_corpus
from faults import at_step
from ranks import outcome_of, run_command, run_ranks
from small import metrics_of, small_config
from stored import RELEASE_0_2, put_back

APART = 10_000  # the ids of one source from those of the next
BASE = "model.vocab_size=40000 eval.every=0 train.micro_batch=1"
TINY = "model.layers=1 model.vocab_size=4000 model.moe.experts=0 diagnostics.every=0 eval.batches=1 log.every=0"


def write_chats(prefix, first, sizes):
    """Documents of those sizes, all of whose tokens are scored."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.int32)
    for document in np.split(np.arange(first, first + sum(sizes)), np.cumsum(sizes)[:-1]):
        builder.add_document(document, [len(document)])
    builder.finalize(f"{prefix}.idx")
    prefix.with_suffix(".mask").write_bytes(b"\1" * sum(sizes))
    counts = {"max_token_id": first + sum(sizes) - 1, "documents": len(sizes), "tokens": sum(sizes), "text_bytes": 0}
    metadata = Metadata(tokenizer="bytes", vocab_size=40000, eod_id=0, checksum="a", mask_checksum="a", **counts)
    prefix.with_suffix(".meta.json").write_text(metadata.to_json())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Sources of one file, of several, of chats, and of both kinds."""
    folder, sizes = tmp_path_factory.mktemp("distinct"), random.Random(0)
    write_with_megatron(folder / "one", range(3001))
    for number, (first, stop) in enumerate([(0, 1234), (2000, 2090), (3000, 4500)]):
        write_with_megatron(folder / f"many-{number}", range(APART + first, APART + stop))
    write_chats(folder / "chats", 2 * APART, [sizes.randint(2, 8) for _ in range(500)])
    write_chats(folder / "both-0", 3 * APART, [sizes.randint(2, 8) for _ in range(200)])
    write_with_megatron(folder / "both-1", range(3 * APART + 5000, 3 * APART + 6500))
    return folder


def walk(recipe, first, last, position=None, past=None):
    """As the trainer draws those steps. Returns each row's labels, the position, the splits and the held-out labels."""
    position, rows, held_out = position or DataPosition(), [], set()
    for step_range in recipe.from_step(first):
        steps = range(max(first, step_range.first), min(last, step_range.last) + 1)
        corpus = open_corpus(step_range.config, recipe, past)
        batches = loader_for(step_range, corpus, recipe).batches(range(step_range.batch), steps.start, position)
        for drawn in islice(batches, len(steps)):
            labels, tokens = drawn.batch.labels, drawn.batch.tokens
            assert labels.shape == (step_range.batch, step_range.config.train.seq_len)
            assert (labels == tokens + 1)[labels >= 0].all()
            rows += [row[row >= 0].tolist() for row in labels]
            position = DataPosition.from_json(json.loads(json.dumps(asdict(drawn.position))))
        past = corpus.splits(position.tokens)
        held_out |= {token for each in corpus.validation.values() for token in read_all(each).labels.flatten().tolist()}
    return rows, position, past, held_out


def random_stage(draw, names, lengths):
    weights = {name: draw.choice([0, 1, 3]) for name in names} | {draw.choice(names): 1}
    train = {"seq_len": draw.choice(lengths), "global_batch": draw.randint(2, 6)}
    return {"train": train, "data": {"weights": weights}}


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 5)) for n in range(100)])
def test_no_recipe_repeats_a_token_within_an_epoch_or_trains_on_a_held_out_one(folder, seed):
    """A fork and a resume go on in the same way: with the checkpoint's position, splits and keys as history."""
    draw = random.Random(seed)
    sources = {"one": "one", "many": "many-*", "chats": "chats", "both": "both-*"}
    names = draw.sample(list(sources), draw.randint(1, 3))
    lengths = draw.choice([[8, 16, 32], [8, 12, 24], [9, 14, 31]])
    keys = random_stage(draw, names, lengths)
    keys["data"] |= {"sources": {name: str(folder / sources[name]) for name in names}, "val_fraction": 0.02}
    keys["train"] |= {"steps": 90} | draw.choice([{}, {"start_batch": 1, "ramp_tokens": 300}])
    starts = sorted(draw.sample(range(2, 60), draw.randint(0, 3)))
    keys["stages"] = {f"s{step}": {"first_step": step} | random_stage(draw, names, lengths) for step in starts}
    config = with_keys(small_config(f"{BASE} run.seed={seed}"), keys)

    rows, held_out, position, past, done = [], set(), None, None, 0
    for stop in [*sorted(draw.sample(range(1, 90), 3)), 90]:
        more, position, past, held = walk(Recipe(config), done + 1, stop, position, past)
        rows, held_out, done = rows + more, held_out | held, stop
        if draw.random() < 0.6 and stop < 90:  # a stage that nobody had planned takes the place of those to come
            begun = {name: asdict(stage) for name, stage in config.stages.items() if stage.first_step <= stop}
            new = {f"new{stop}": {"first_step": stop + 1} | random_stage(draw, names, lengths)}
            config = with_history(with_keys(config, {"stages": begun | new}), config, stop, [])

    assert held_out.isdisjoint(token for row in rows for token in row)
    for source in open_corpus(Recipe(config).at(90).config, Recipe(config), past).sources:
        number = int(source.files[0].read(0, 1)[0]) // APART
        # Not every token is a label, and each file's end and each change of length may leave less than a sample over.
        documents = sum(file.metadata.documents for file in source.files if file.mask)
        epoch = source.samples.tokens - documents - max(lengths) * (len(source.files) + len(config.stages) + 1)
        seen = set()
        for row in (row for row in rows if row[0] // APART == number):
            assert len(set(row)) == len(row)
            if not seen.isdisjoint(row):
                assert len(seen) >= epoch, "a token came again before the others had come"
                break
            seen.update(row)
    assert walk(Recipe(config), 1, 90)[0] == rows  # the saved configuration repeats the run, unbroken


def test_a_planned_length_gets_whole_runs_of_text_and_the_epoch_is_used_up(folder):
    stage = "stages.a={first_step:43,train:{seq_len:32,global_batch:1}}"
    keys = f"{BASE} data.paths=[{folder}/one] data.val_fraction=0 train.seq_len=8 train.global_batch=8"
    rows = walk(Recipe(small_config(f"{keys} {stage} train.steps=51")), 1, 51)[0]
    assert all(row == list(range(row[0], row[0] + len(row))) for row in rows)
    assert sorted(token for row in rows for token in row) == list(range(1, 93 * 32 + 1))


@pytest.mark.parametrize(
    "keys",
    [
        "train.global_batch=6 train.start_batch=2 train.ramp_tokens=128",
        "stages.a={first_step:5,train:{seq_len:16,global_batch:6},data:{weights:[0,1]}}",
        "data.phases=[{after_tokens:100,weights:[0,1]}]",
    ],
)
def test_a_skipped_window_leaves_out_the_samples_of_its_own_steps(folder, keys):
    keys = f"{BASE} data.paths=[{folder}/one,{folder}/many-*] train.seq_len=8 train.steps=12 {keys}"
    recipe = Recipe(small_config(keys))
    _, position, _, _ = walk(recipe, 1, 2)
    harmful = {token for row in walk(recipe, 3, 7, position)[0] for token in row}
    trained = walk(Recipe(small_config(f"{keys} data.skip_steps=[[3,7]]")), 1, 12)[0]
    assert harmful.isdisjoint(token for row in trained for token in row)


def test_drawing_a_batch_looks_at_the_mixture_once_for_each_phase(folder, monkeypatch):
    keys = f"{BASE} data.paths=[{folder}/one] train.global_batch=64 data.phases=[{{after_tokens:99,weights:{{one:1}}}}]"
    recipe, calls, weights_at = Recipe(small_config(keys)), [], DataConfig.weights_at
    monkeypatch.setattr(DataConfig, "weights_at", lambda *arguments: calls.append(1) or weights_at(*arguments))
    walk(recipe, 1, 1)
    assert len(calls) <= 3  # with the step that is read ahead


def labels_of(words, before=None):
    """Inside a rank: the outcome, and the labels that were trained on and validated on."""
    seen = {"compute_gradients": [], "evaluate": []}
    for name, labels in seen.items():

        def spy(engine, batch, *others, labels=labels, method=getattr(Engine, name), **named):  # noqa: B008
            labels += batch.labels[batch.labels >= 0].tolist()
            return method(engine, batch, *others, **named)

        setattr(Engine, name, spy)
    return outcome_of(words, before), *seen.values()


@pytest.mark.parametrize("step", [13, 24])
def test_a_run_of_release_0_2_repeats_nothing_that_it_has_seen(tmp_path, step):
    """That release had begun a new order at step 21, with the longer samples."""
    put_back(tmp_path)
    stored = json.loads((RELEASE_0_2 / "labels.json").read_text())[:step]
    fork = f"run.dir=fork checkpoint.dir=null checkpoint.fork_from=store/step_{step:08d}" * (step < 24)
    words = ["train", "-cn", "run/config.yaml", "train.stop_at=null", *fork.split()]
    ((outcome, trained, validated),) = run_ranks(1, labels_of, words, partial(os.chdir, tmp_path))
    assert outcome.code == 0 and "joined from the runs" in outcome.stdout, outcome
    assert len(set(trained)) == len(trained) == 16 * (37 - step)
    assert set(trained).isdisjoint(token for labels in stored for token in labels)
    assert max(trained) < 646 < min(validated)
    if step < 24:
        assert trained[: 16 * 7] == sum(json.loads((RELEASE_0_2 / "labels.json").read_text())[13:20], [])  # noqa: RUF017


def test_a_file_that_appears_during_a_stage_is_refused_by_the_next(train, tmp_path):
    write_with_megatron(tmp_path / "web-1", range(2000))
    write_with_megatron(tmp_path / "late", range(2000, 4000))
    keys = f"{TINY} data.paths=[{tmp_path}/web-*] stages.a.first_step=4"
    arrive = partial(at_step, 2, 0, partial(copy_dataset, tmp_path / "late", tmp_path / "web-0"))
    assert "no longer gives the training tokens" in train(1, keys, code=2, before=arrive).stderr
    assert (tmp_path / "run" / "checkpoints" / "step_00000003").exists()


def copy_dataset(prefix, target):
    for ending in (".bin", ".idx"):
        shutil.copy(f"{prefix}{ending}", f"{target}{ending}")


def test_what_was_held_out_or_trained_on_stays_so_along_a_runs_ancestry(train_words, tmp_path):
    write_with_megatron(tmp_path / "a", range(401))
    write_with_megatron(tmp_path / "b", range(1000, 1401))
    copy_dataset(tmp_path / "a", tmp_path / "moved")

    def run(name, keys, code=0):
        words = train_words(f"{TINY} data.paths=[{tmp_path}/a] train.steps=8 {keys}", name)
        ((outcome, trained, validated),) = run_ranks(1, labels_of, words)
        assert outcome.code == code, outcome
        return outcome.stderr if code else (set(trained), set(validated))

    trained, held_out = run("first", "")
    start = f"checkpoint.init_from={tmp_path}/first"
    longer = run("longer", f"{start} train.seq_len=64 data.paths=[{tmp_path}/moved]")
    assert longer[1] == held_out and longer[0].isdisjoint(held_out) and trained.isdisjoint(held_out)
    first, second = (metrics_of(tmp_path / name)[-1] for name in ("first", "longer"))
    assert first["val_data"] == second["val_data"] and first["val_set"] != second["val_set"]
    (scored,) = run_command(1, "eval", tmp_path / "longer", "--json")
    assert json.loads(scored.stdout)["loss"] == pytest.approx(second["val_loss"], rel=1e-5)
    grandchild = f"checkpoint.init_from={tmp_path}/longer data.val_paths=[{tmp_path}/b]"
    assert run("grandchild", grandchild)[0].isdisjoint(held_out)

    run("whole", f"data.val_paths=[{tmp_path}/b]")
    start = f"checkpoint.init_from={tmp_path}/whole"
    assert "have been trained on. Give data.val_sets" in run("refused", start, 2)
    assert "has been held out" in run("refused", f"--check {start} data.paths=[{tmp_path}/b]", 2)


def test_a_run_of_release_0_2_passes_on_what_it_held_out(tmp_path):
    put_back(tmp_path)
    keys = "run.dir=next checkpoint.dir=null checkpoint.init_from=run stages={} train.stop_at=12 train.global_batch=16"
    words = ["train", "-cn", "run/config.yaml", *keys.split(), "data.val_fraction=0.2"]
    ((outcome, _, validated),) = run_ranks(1, labels_of, words, partial(os.chdir, tmp_path))
    assert outcome.code == 0 and min(validated) == 647, outcome


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ("stages.a={first_step:5,data:{weights:[1,1]}}", range(5, 9)),
        ("stages={a:{first_step:3,data:{weights:[0,1]}},b:{first_step:6,data:{weights:[1,0]}}}", range(3, 6)),
        ("data.phases=[{after_tokens:200,weights:[1,1]}]", range(4, 9)),
        ("data.phases=[{first_step:7,weights:[1,1]}] stages.a.after_tokens=128", range(7, 9)),
        ("data.weights=null", range(1, 9)),
    ],
)
def test_documents_are_kept_apart_only_from_where_chats_join(folder, tmp_path, keys, steps):
    keys = f"{BASE} data.paths=[{folder}/one,{folder}/chats] data.weights=[1,0] train.steps=8 {keys}"
    config = checked_against_data(small_config(keys))
    assert [step for step in range(1, 9) if Recipe(config).at(step).config.data.separate_documents] == list(steps)
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert checked_against_data(load_config(name=str(tmp_path / "config.yaml"))) == config
    with pytest.raises(InputError, match=f"from step {steps[0]} on .* data.separate_documents=false"):
        checked_against_data(small_config(f"{keys} data.separate_documents=false"))


def test_chats_are_validated_apart_in_a_stage_that_does_not_train_on_them(train, folder, tmp_path):
    keys = f"{TINY} {BASE} eval.every=1 train.steps=1 optim.lr=0 data.paths=[{folder}/one]"
    losses = set()
    for name in ("null", "true"):
        train(1, f"{keys} data.val_paths=[{folder}/chats] data.separate_documents={name}", name)
        losses.add(metrics_of(tmp_path / name)[-1]["val_loss"])
    assert len(losses) == 1


def test_a_run_from_anothers_weights_goes_on_in_its_epoch(train_words, folder, tmp_path):
    by_run, start = {}, ""
    runs = [("first", "one", 16), ("second", "one", 16), ("aside", "chats", 16), ("third", "one", 8)]
    common = f"{TINY} model.vocab_size=40000 eval.every=0"
    for name, source, length in runs:
        keys = f"{common} data.paths=[{folder}/{source}] train.steps=4 train.seq_len={length} {start}"
        ((outcome, labels, _),) = run_ranks(1, labels_of, train_words(keys, name))
        assert outcome.code == 0 and labels and "starts anew" not in outcome.stdout + outcome.stderr, outcome
        by_run[name] = labels
        start = f"checkpoint.init_from={tmp_path / name}"
    trained = [label for labels in by_run.values() for label in labels]
    assert len(set(trained)) == len(trained)
    keys = f"{common} data.paths=[{folder}/one] train.steps=1 train.seq_len=8 data.val_fraction=0.5 {start}"
    (outcome,) = run_command(1, *train_words(keys, "shorter"))
    assert "starts anew, since it has other files, or holds out" in outcome.stdout + outcome.stderr, outcome
    assert run_command(1, "average", tmp_path / "first", tmp_path / "second", "--out", tmp_path / "mean")[0].code == 0
    keys = f"{common} data.paths=[{folder}/one] train.steps=1 checkpoint.init_from={tmp_path / 'mean'}"
    ((_, labels, _),) = run_ranks(1, labels_of, train_words(keys, "after_mean"))
    assert labels and set(labels).isdisjoint(by_run["first"] + by_run["second"])
