"""Validation documents in the training data, and indexes whose documents cannot be told apart."""

import logging
from pathlib import Path

import numpy as np
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from attnres_parallel.runtime.errors import InputError
from attnres_train.data import document_hashes
from attnres_train.data.token_file import TokenFile
from attnres_train.prepare import writer
from attnres_train.training.data_checks import check_data
from attnres_train.training.sources import open_corpus
from preparing import jsonl, run, save
from small import small_config

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("in_empty_folder")]


def prepared(name, numbers):
    run(save(f"{name}.jsonl", jsonl(f"the document number {n}" for n in numbers)), out=name, workers=1)
    return name


def check(more=""):
    config = small_config(f"data.paths=[train] data.val_paths=[val] {more}")
    check_data(config.data, open_corpus(config))


def test_validation_documents_in_the_training_data_are_noticed(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("attnres_train"), "propagate", True)
    prepared("train", range(300))
    prepared("val", range(300, 400))
    check()
    assert not caplog.text
    prepared("val", range(299, 399))
    check()
    assert "validation set val (at least 1) are also in the training data, as in train" in caplog.text
    prepared("val", range(290, 0, -7))
    with pytest.raises(InputError, match=r"100\.0% of the documents of the validation set val"):
        check()
    check("data.allow_changes=true")


def test_a_run_refuses_them_before_its_first_step_and_when_a_source_joins(train, tmp_path):
    for name, numbers in [("clean", range(100, 200)), ("leaky", range(50)), ("val", range(30, 50))]:
        prepared(name, numbers)
    keys = f"model.layers=1 train.steps=1 diagnostics.every=0 data.val_paths=[{tmp_path}/val]"
    both = f"data.paths=[{tmp_path}/clean,{tmp_path}/leaky]"
    assert "also in the training data" in train(1, f"{keys} {both}", code=2).stderr
    train(1, f"{keys} data.paths=[{tmp_path}/clean]")
    assert "also in the training data" in train(1, f"{keys} {both} train.steps=2", code=2).stderr


def test_a_large_dataset_is_searched_through_its_stored_hashes(monkeypatch):
    monkeypatch.setattr(writer, "STORED_FROM_TOKENS", 10_000)
    monkeypatch.setattr(document_hashes, "_PROBES", 8)
    monkeypatch.setattr(document_hashes, "_MOST_COMPUTED_TOKENS", 5_000)
    train = TokenFile(prepared("train", [*range(20_000), *[7] * 5_000]), 257)
    assert Path("train.hashes").stat().st_size == 8 * 20_000
    sets = [[TokenFile(prepared(name, numbers), 257)] for name, numbers in [("a", range(90)), ("b", range(-90, 0))]]
    inside, outside = document_hashes.find_overlaps(sets, document_hashes.checkable([train]))
    assert (inside.share, outside.share) == (1, 0) and 8 <= inside.documents < 90


@pytest.mark.parametrize("documents", [[0, 1, 2], [0, 3, 2, 6], [1, 3, 6], []], ids=str)
def test_a_faulty_list_of_documents_is_refused_where_it_is_needed(documents):
    builder = IndexedDatasetBuilder("out.bin", np.uint16)
    for number in range(6):
        builder.add_document([number] * 20, [20])
    builder.document_indices = documents
    builder.finalize("out.idx")
    open_corpus(small_config("data.paths=[out]"))
    with pytest.raises(InputError, match=r"list of documents in out\.idx does not rise from 0 to its 6 sequences"):
        open_corpus(small_config("data.paths=[out] data.separate_documents=true"))
