"""The order, mixing and splitting of samples, and the files that they come from."""

import os
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

from attnres_parallel.runtime import mcore  # noqa: F401 (it imports megatron-core quietly)
from attnres_parallel.runtime.errors import InputError
from attnres_train.commands.main import main
from attnres_train.data.batch import UNSCORED, Batch
from attnres_train.data.loader import Loader, rows_of, validation_batches
from attnres_train.data.order import position_of, sample_at, source_at
from attnres_train.data.position import DataPosition
from attnres_train.data.token_file import TokenFile
from attnres_train.loading import load_config
from attnres_train.training.sources import open_corpus
from small import small_config


def write_with_megatron(prefix, tokens, dtype=np.int32):
    """As its preprocessing tool does: documents of several sentences."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in np.array_split(np.array(tokens), 7):
        builder.add_document(document, [len(document) // 2, len(document) - len(document) // 2])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def config_of(*prefixes, more=""):
    return small_config(f"model.vocab_size=80000 train.seq_len=10 data.paths=[{','.join(prefixes)}] {more}")


def corpus_of(*prefixes, more=""):
    return open_corpus(config_of(*prefixes, more=more))


def read_all(samples):
    return Batch(*map(torch.cat, zip(*map(samples.read, range(len(samples))), strict=True)))


def first_tokens(config, steps, step=1, position=None, ranks=1):
    """Of each sample of each step, which in these files tells the sample; and the position after them."""
    sources, size = open_corpus(config).sources, config.train.global_batch
    loaders = [
        Loader(sources, config.data, size, config.run.seed).batches(
            rows_of(rank, ranks, size), step, position or DataPosition()
        )
        for rank in range(ranks)
    ]
    taken = list(islice(zip(*loaders, strict=True), steps))
    return [[int(row[0]) for batch, *_ in parts for row in batch.tokens] for parts in taken], taken[-1][0][1]


@pytest.mark.parametrize("samples", [1, 2, 3, 17, 64, 1000])
def test_every_epoch_is_a_permutation(samples):
    for epoch in range(3):
        assert sorted(sample_at(epoch * samples + i, samples, "5") for i in range(samples)) == list(range(samples))
        for i in range(samples):
            assert position_of(sample_at(epoch * samples + i, samples, "5"), samples, epoch, "5") == i


def test_the_order_is_well_mixed_and_differs_by_epoch_and_seed():
    orders = [
        [sample_at(first + i, 2000, seed) for i in range(2000)] for first, seed in [(0, "0"), (2000, "0"), (0, "1")]
    ]
    correlations = np.corrcoef([range(2000), np.roll(orders[0], 1), *orders])
    assert np.abs(correlations - np.eye(5)).max() < 0.1


def test_the_order_is_part_of_the_checkpoint_format():
    assert [sample_at(position, 10**9 + 7, "3") for position in (0, 1, 10**10)] == [558181957, 495996868, 916880682]


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_samples_tile_megatron_files_and_the_splits_do_not_meet(tmp_path, dtype):
    write_with_megatron(tmp_path / "web-0", range(1005), dtype)
    write_with_megatron(tmp_path / "web-1", range(5000, 5195), dtype)
    corpus = corpus_of(f"{tmp_path}/web-*", more="data.val_fraction=0.05")
    training = read_all(corpus.sources[0].samples)
    assert training.tokens.flatten().tolist() == [*range(1000), *range(5000, 5130)]
    assert torch.equal(training.labels, training.tokens + 1)
    assert read_all(corpus.validation["web-*"]).tokens.flatten().tolist() == [*range(5135, 5185)]


def test_document_starts_come_from_the_index(tmp_path):
    """Seven documents of 15 tokens, each in two sentences."""
    prefix = write_with_megatron(tmp_path / "a", range(105))
    batch = read_all(corpus_of(prefix, more="data.separate_documents=true data.val_fraction=0").sources[0].samples)
    assert batch.tokens[batch.starts].tolist() == [0, 15, 30, 45, 60, 75, 90]
    assert not read_all(corpus_of(prefix).sources[0].samples).starts.any()


def test_validation_files_replace_the_held_out_ends(tmp_path):
    held_out = write_with_megatron(tmp_path / "val", range(500, 531))
    corpus = corpus_of(write_with_megatron(tmp_path / "a", range(101)), more=f"data.val_paths=[{held_out}]")
    assert (len(corpus.sources[0].samples), list(corpus.validation)) == (10, ["val"])
    (batch,) = validation_batches(corpus.validation["val"], 32, 4, range(4))
    assert batch.labels[:, 0].tolist() == [501, 511, 521, UNSCORED]
    assert batch.tokens.min() >= 0
    with pytest.raises(InputError, match="val is in both"):
        corpus_of(f"{tmp_path}/*", more=f"data.val_paths=[{held_out}]")


def test_samples_do_not_depend_on_ranks_restarts_batch_size_or_the_length_of_the_run(tmp_path):
    prefix = write_with_megatron(tmp_path / "a", range(230))
    config = config_of(prefix, more="train.global_batch=8")
    unbroken, _ = first_tokens(config, 7)  # into the third epoch of 21 samples
    start, position = first_tokens(config, 3, ranks=2)
    longer = config_of(prefix, more="train.global_batch=16 train.steps=999")
    rest, _ = first_tokens(longer, 2, 4, position, ranks=4)
    flat = [sample for step in unbroken for sample in step]
    assert [sample for step in start + rest for sample in step] == flat
    assert sorted(flat[:21]) == sorted(flat[21:42]) == list(range(0, 210, 10))
    assert flat[:21] != flat[21:42]


@pytest.mark.parametrize("first", [0, 10**15])
def test_every_stretch_of_a_mixture_has_its_weights(first):
    counts = Counter(source_at(first + i, [0.7, 0.7, 0.99, 1.0]) for i in range(1000))
    assert [counts[source] for source in range(4)] == pytest.approx([700, 0, 290, 10], abs=3)
    assert 1 not in counts


@pytest.fixture
def three(tmp_path):
    """Sources of 300, 100 and 100 samples, whose tokens tell them apart."""
    sizes = {"a": 3001, "b": 1001, "c": 1001}
    return [
        write_with_megatron(tmp_path / name, range(10000 * i, 10000 * i + n))
        for i, (name, n) in enumerate(sizes.items())
    ]


def by_source(steps):
    return [[sample for step in steps for sample in step if sample // 10000 == source] for source in range(3)]


def test_weights_and_phases_never_repeat_or_drop_a_sources_samples(three):
    common = "data.val_fraction=0 train.global_batch=20"
    by_size = by_source(first_tokens(config_of(*three, more=common), 25)[0])
    assert list(map(len, by_size)) == pytest.approx([300, 100, 100], abs=2)

    phased = config_of(*three, more=f"{common} data.weights=[1,3,0] data.phases=[{{first_step:4,weights:[1,0,1]}}]")
    steps, position = first_tokens(phased, 6)
    assert list(map(len, by_source(steps[:3]))) == pytest.approx([15, 45, 0], abs=1)
    assert list(map(len, by_source(steps[3:]))) == pytest.approx([30, 0, 30], abs=1)
    # The user then lists the sources in another order, with other weights.
    steps += first_tokens(config_of(*reversed(three), more=f"{common} data.weights=[1,1,2]"), 4, 7, position)[0]
    for taken, order in zip(by_source(steps), by_size, strict=True):
        assert taken == order[: len(taken)]


def test_a_skipped_window_leaves_out_just_the_batches_of_its_steps(three):
    plain, _ = first_tokens(config_of(*three), 8)
    skipping, position = first_tokens(config_of(*three, more="data.skip_steps=[[3,5]]"), 5)
    assert skipping == plain[:2] + plain[5:]
    assert position.skipped == [[3, 5]]


def test_the_key_of_a_large_source_is_part_of_the_checkpoint_format(tmp_path):
    (source,) = corpus_of(write_with_megatron(tmp_path / "a", np.arange(5 * 10**6) % 79999)).sources
    assert source.key == "49257cebd4c8ee83-4950000-0"


def test_start_up_reads_a_fixed_amount_of_a_huge_file(tmp_path, monkeypatch):
    """A sparse file of 2^31 tokens, which is beyond 32-bit offsets too."""
    from megatron.core.datasets.indexed_dataset import _IndexWriter

    with _IndexWriter(str(tmp_path / "huge.idx"), np.uint16) as index:
        index.write([2**29] * 4, None, range(5))
    with (tmp_path / "huge.bin").open("wb") as file:
        file.seek(2**32 - 2)
        file.write(b"\x07\x00")
    counts, read = [], TokenFile.read
    monkeypatch.setattr(TokenFile, "read", lambda self, start, count: counts.append(count) or read(self, start, count))
    (source,) = corpus_of(str(tmp_path / "huge")).sources
    assert sum(counts) <= 2**22
    assert len(source.samples) > 2 * 10**8
    assert source.files[0].read(2**31 - 2, 2).tolist() == [0, 7]


def test_large_ids_are_exact_and_one_beyond_the_vocabulary_names_the_file(tmp_path):
    ids = [1, 65535, 65536, 70000] * 10
    prefix = write_with_megatron(tmp_path / "wide", ids)
    assert TokenFile(prefix, 70001).read(0, 40).tolist() == ids
    with pytest.raises(InputError, match=r"wide.bin holds id 70000 at token 3, beyond model.vocab_size=70000"):
        TokenFile(prefix, 70000)


@pytest.mark.parametrize(
    ("ending", "spoil", "complaint"),
    [
        (".bin", lambda data: data[:-8], "a.bin has 3992 bytes"),
        (".bin", lambda data: b"", "a.bin is empty"),
        (".idx", lambda data: data[:-8], "not a readable Megatron dataset"),
        (".idx", lambda data: data[:12], "not a readable Megatron dataset"),
        (".idx", lambda data: b"<html>" + data, "not a readable Megatron dataset"),
        (".bin", lambda data: b"\xff" * len(data), "negative id"),
    ],
)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_damaged_files_are_refused(tmp_path, ending, spoil, complaint):
    prefix = write_with_megatron(tmp_path / "a", range(1000))
    path = tmp_path / f"a{ending}"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=complaint):
        TokenFile(prefix, 1000)


def test_prepared_text_is_checked_by_its_metadata(tmp_path):
    (tmp_path / "text.txt").write_text("words " * 100)
    assert main(["prepare", str(tmp_path / "text.txt"), "--out", str(tmp_path / "a"), "--workers", "1"]) == 0
    with pytest.raises(InputError, match=r"a.bin holds id 256, beyond model.vocab_size=256.*at least 257"):
        TokenFile(str(tmp_path / "a"), 256)
    with pytest.raises(InputError, match=r"a.bin has 601 tokens: too few .* train.seq_len=512"):
        open_corpus(load_config([f"data.paths=[{tmp_path}/a]", "train.seq_len=512"]))
    write_with_megatron(tmp_path / "a", range(200))
    with pytest.raises(InputError, match="stale"):
        TokenFile(str(tmp_path / "a"), 264)


@pytest.mark.parametrize("way", ["name", "link", "copy"])
def test_no_source_trains_on_what_another_holds_out(tmp_path, way):
    for number in range(2):
        write_with_megatron(tmp_path / f"web-{number}", range(10000 * number, 10000 * number + 1000))
    for ending in (".bin", ".idx"):
        (shutil.copy if way == "copy" else os.symlink)(tmp_path / f"web-0{ending}", tmp_path / f"same{ending}")
    again = str(tmp_path / ("web-0" if way == "name" else "same"))
    corpus = corpus_of(str(tmp_path / "web-*"), again, more="data.val_fraction=0.2")
    trained, held_out = (
        {int(token) for samples in each for token in read_all(samples).labels.flatten()}
        for each in ([source.samples for source in corpus.sources], corpus.validation.values())
    )
    assert len(held_out) > 500 and len(trained) > 1300 and not trained & held_out
    with pytest.raises(InputError, match=r"in both the validation data and the training data"):
        corpus_of(str(tmp_path / "web-*"), more=f"data.val_paths=[{again}]")


@pytest.mark.parametrize("ending", [".bin", ".idx"])
def test_a_file_that_is_cut_short_while_open_is_named(tmp_path, ending):
    (source,) = corpus_of(write_with_megatron(tmp_path / "a", range(9000)), more="data.separate_documents=true").sources
    os.truncate(tmp_path / f"a{ending}", 40)
    with pytest.raises(InputError, match=f"a{ending} has been cut short"):
        source.samples.read(800)
