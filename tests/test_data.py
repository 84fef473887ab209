import numpy as np
import pytest
import torch

from attnres_parallel import mcore  # noqa: F401 (it imports megatron-core quietly)
from attnres_parallel.errors import InputError
from attnres_train.cli import main
from attnres_train.config.compose import load_config
from attnres_train.data.batch import UNSCORED
from attnres_train.data.corpus import Corpus
from attnres_train.data.loader import rows_of, training_batches, validation_batches
from attnres_train.data.order import sample_at
from attnres_train.data.token_file import TokenFile
from small import small_config


def write_with_megatron(prefix, tokens, dtype=np.int32):
    """As its preprocessing tool does: documents of several sentences."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in np.array_split(np.array(tokens), 7):
        builder.add_document(document, [len(document) // 2, len(document) - len(document) // 2])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def corpus_of(*prefixes, more=""):
    return Corpus(small_config(f"model.vocab_size=80000 train.seq_len=10 data.paths=[{','.join(prefixes)}] {more}"))


@pytest.mark.parametrize("samples", [1, 2, 3, 17, 64, 1000])
def test_every_epoch_is_a_permutation(samples):
    for epoch in range(3):
        assert sorted(sample_at(epoch * samples + i, samples, 5) for i in range(samples)) == list(range(samples))


def test_the_order_is_well_mixed_and_differs_by_epoch_and_seed():
    orders = [[sample_at(first + i, 2000, seed) for i in range(2000)] for first, seed in [(0, 0), (2000, 0), (0, 1)]]
    correlations = np.corrcoef([range(2000), np.roll(orders[0], 1), *orders])
    assert np.abs(correlations - np.eye(5)).max() < 0.1


def test_the_order_is_part_of_the_checkpoint_format():
    assert [sample_at(position, 10**9 + 7, 3) for position in (0, 1, 10**10)] == [558181957, 495996868, 916880682]


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_samples_tile_megatron_files_and_the_splits_do_not_meet(tmp_path, dtype):
    first = write_with_megatron(tmp_path / "a", range(1000), dtype)
    second = write_with_megatron(tmp_path / "b", range(5000, 5205), dtype)
    corpus = corpus_of(first, second, more="data.val_fraction=0.1")
    training = corpus.training.batch(range(len(corpus.training)))
    assert training.tokens.flatten().tolist() == [*range(890), *range(5000, 5180)]
    assert torch.equal(training.labels, training.tokens + 1)
    held_out = corpus.validation.batch(range(len(corpus.validation)))
    assert held_out.tokens.flatten().tolist() == [*range(900, 990), *range(5184, 5204)]


def test_document_starts_come_from_the_index(tmp_path):
    """Seven documents of 15 tokens, each in two sentences."""
    prefix = write_with_megatron(tmp_path / "a", range(105))
    samples = corpus_of(prefix, more="data.separate_documents=true data.val_fraction=0").training
    batch = samples.batch([*range(len(samples)), None])
    assert batch.tokens[batch.starts].tolist() == [0, 15, 30, 45, 60, 75, 90]
    assert not corpus_of(prefix).training.batch([0, 1]).starts.any()


def test_validation_files_replace_the_held_out_ends(tmp_path):
    held_out = write_with_megatron(tmp_path / "val", range(500, 531))
    corpus = corpus_of(write_with_megatron(tmp_path / "a", range(101)), more=f"data.val_paths=[{held_out}]")
    assert (len(corpus.training), len(corpus.validation)) == (10, 3)
    (batch,) = validation_batches(corpus.validation, 8, 4, range(4))
    assert batch.labels[:, 0].tolist() == [501, 511, 521, UNSCORED]
    assert batch.tokens.min() >= 0


def test_batches_do_not_depend_on_the_number_of_ranks_or_on_restarts(tmp_path):
    samples = corpus_of(write_with_megatron(tmp_path / "a", range(230))).training

    def steps(ranks, first, count):
        loaders = [training_batches(samples, 0, 8 * first, 8, rows_of(rank, ranks, 8)) for rank in range(ranks)]
        return torch.stack([torch.cat([next(loader).tokens for loader in loaders]) for _ in range(count)])

    unbroken = steps(1, 0, 7)  # into the third epoch
    assert torch.equal(torch.cat([steps(2, 0, 3), steps(4, 3, 4)]), unbroken)
    assert len(unbroken.flatten(0, 1)[: len(samples)].unique(dim=0)) == len(samples)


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
        Corpus(load_config([f"data.paths=[{tmp_path}/a]", "train.seq_len=512"]))
    write_with_megatron(tmp_path / "a", range(200))
    with pytest.raises(InputError, match="stale"):
        TokenFile(str(tmp_path / "a"), 264)
