"""What the tests of `attnres prepare` share. They work in an empty folder, with short paths."""

import json
from pathlib import Path

from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from attnres_train.prepare.job import prepare

TEXTS = ["first\nof three", "naïve 残差 🙂\u2028", " a\r\nb "]


def jsonl(texts, key="text"):
    return "".join(json.dumps({"id": 7, key: text}, ensure_ascii=False) + "\n" for text in texts)


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def run(*inputs, out="out", tokenizer="bytes", workers=2, **flags):
    return prepare(inputs, out, tokenizer_name=tokenizer, text_key="text", workers=workers, **flags)


def stored_ids(prefix="out"):
    dataset = IndexedDataset(prefix)
    return [dataset[number].tolist() for number in range(len(dataset))]


def assert_megatron_writes_the_same(prefix, documents, dtype):
    builder = IndexedDatasetBuilder("reference.bin", dtype)
    for ids in documents:
        builder.add_document(ids, [len(ids)])
    builder.finalize("reference.idx")
    for ending in (".bin", ".idx"):
        assert Path(prefix + ending).read_bytes() == Path("reference" + ending).read_bytes()
