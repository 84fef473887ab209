"""Chats and prompts with answers, from `prepare` to the loss."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

import reference
from attnres_parallel.runtime.errors import InputError
from attnres_train.commands.main import main
from attnres_train.data.batch import UNSCORED
from attnres_train.data.metadata import read_metadata
from attnres_train.training.sources import checked_against_data, open_corpus
from exported import tokenizer_with_merges
from preparing import run, save, stored_ids
from ranks import run_command, run_ranks
from small import metrics_of, small_config, step_of

pytestmark = pytest.mark.usefixtures("in_empty_folder")

CHAT = [
    {"role": "system", "content": "one"},
    {"role": "user", "content": "two 残"},
    {"role": "assistant", "content": "one two"},
    {"role": "user", "content": "one two"},
    {"role": "assistant", "content": "差"},
]
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}|{{ m.content }}</s>{% endfor %}"


def save_records(records, name="in.jsonl"):
    return save(name, "".join(json.dumps(each) + "\n" for each in records))


def scored_ids():
    mask = iter(Path("out.mask").read_bytes())
    return [[token for token in ids if next(mask)] for ids in stored_ids()]


@pytest.mark.parametrize(
    ("record", "text", "scored"),
    [
        ({"prompt": "é: ", "completion": "naïve"}, "é: naïve", "naïve"),
        ({"prompt": "", "answer": "4"}, "4", "4"),
        ({"messages": CHAT[1:]}, "user: two 残\nassistant: one two\nuser: one two\nassistant: 差\n", "one two\n差\n"),
        ({"prompt": CHAT[2:4], "response": CHAT[4:]}, "assistant: one two\nuser: one two\nassistant: 差\n", "差\n"),
    ],
)
def test_only_answers_and_the_end_after_one_are_scored(record, text, scored):
    run(save_records([record]))
    assert stored_ids() == [[*text.encode(), 256]]
    assert scored_ids() == [[*scored.encode(), 256]]


def test_a_chat_is_written_with_the_tokenizers_template():
    Path("own").mkdir()
    tokenizer_with_merges(Path("own/tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": TEMPLATE}
    save("own/tokenizer_config.json", json.dumps(settings))
    run(save_records([{"messages": CHAT}]), tokenizer="own", workers=1)
    from tokenizers import Tokenizer

    decode = Tokenizer.from_file("own/tokenizer.json").decode
    assert (
        decode(stored_ids()[0], False) == "".join(f"<s>{each['role']}|{each['content']}</s>" for each in CHAT) + "</s>"
    )
    assert decode(scored_ids()[0], False) == "one two</s>差</s></s>"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": CHAT[:2]}, "no message has the role 'assistant'"),
        ({"messages": [{"role": "assistant"}]}, "each with a text under"),
        ({"prompt": "a", "completion": ""}, "not empty"),
    ],
)
def test_a_record_without_an_answer_is_refused_by_its_line(record, message):
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        run(save_records([{"messages": CHAT}, record]))


@pytest.fixture
def sums(in_empty_folder):
    """Documents of 6 to 8 tokens, so that a sample of 16 holds two and some padding."""
    run(save_records({"prompt": f"{n}+{n}=", "completion": str(2 * n)} for n in range(1, 10) for _ in range(9)))


@pytest.mark.usefixtures("sums")
def test_packed_documents_score_as_they_would_alone():
    config = checked_against_data(small_config("data.paths=[out] data.val_fraction=0 train.global_batch=1"))
    samples = open_corpus(config).sources[0].samples
    batches = [samples.read(number) for number in range(len(samples))]
    assert [token for each in batches for token in each.labels[each.labels >= 0].tolist()] == sum(scored_ids(), [])  # noqa: RUF017

    ((state, result, _),) = run_ranks(1, step_of, config, batches[-2])
    tokens = torch.tensor([[*b"9+9=18", 256]])
    alone = batches[0]._make([tokens[:, :-1], tokens[:, 1:].where(torch.arange(6) >= 3, -1), tokens[:, 1:] < 0])
    assert batches[-2].starts.sum() == 3
    assert result.loss == pytest.approx(reference.loss_and_gradients(state, alone, config)[0], rel=1e-6)


@pytest.mark.usefixtures("sums")
def test_a_run_on_them_is_the_same_under_a_layout_and_notices_another_mask(train, tmp_path):
    keys = f"model.layers=2 data.paths=[{tmp_path}/out] data.val_fraction=0.1 train.steps=3"
    train(1, keys, "one")
    train(4, f"{keys} parallel.cp=2")
    one, four = ([row["loss"] for row in metrics_of(tmp_path / name)] for name in ("one", "run"))
    assert four == pytest.approx(one, rel=1e-5)
    scores = json.loads(run_command(1, "eval", tmp_path / "run", "--json")[0].stdout)
    assert scores["loss"] == pytest.approx(metrics_of(tmp_path / "run")[-1]["val_loss"], rel=1e-5)

    run(save_records({"prompt": f"{n}+{n}", "completion": f"={2 * n}"} for n in range(1, 10) for _ in range(9)))
    assert "data.allow_changes" in train(1, f"{keys} train.steps=4", code=2).stderr
    Path("out.mask").unlink()
    assert "out.mask" in train(1, keys, "new", code=2).stderr


def test_documents_that_would_lose_their_whole_answer_are_left_out():
    lost, cut = {"prompt": "p" * 17, "completion": "a"}, {"prompt": "p" * 16, "completion": "bc"}
    config = small_config("data.paths=[out] data.val_fraction=0")
    run(save_records([lost, cut, lost]))
    samples = open_corpus(config).sources[0].samples
    assert len(samples) == 1 and samples.read(0).labels.flatten().tolist() == [UNSCORED] * 15 + [ord("b")]
    run(save_records([lost]))
    with pytest.raises(InputError, match="No document of out has its answer"):
        open_corpus(config)


@pytest.mark.parametrize("plain_bytes", [40, 4000], ids=["mostly answers", "mostly text"])
def test_plain_documents_among_answers_are_whole(plain_bytes):
    texts = ["".join(chr(97 + (n * i) % 26) for i in range(plain_bytes - 1)) for n in (1, 3)]
    answers = [{"prompt": f"{n}=", "completion": "N"} for n in range(30)]
    run(save_records([*answers[:9], {"text": texts[0]}, *answers[9:], {"text": texts[1]}]))
    samples = open_corpus(small_config("data.paths=[out] data.val_fraction=0")).sources[0].samples
    labels = [token for n in range(len(samples)) for token in samples.read(n).labels.flatten().tolist() if token >= 0]
    plain = [token for text in texts for token in (*text.encode(), 256)][1:][: (2 * plain_bytes - 1) // 16 * 16]
    scored = [ord("N"), 256] * 30
    assert labels == (plain + scored if plain_bytes == 40 else scored + plain)
    assert samples.cut_documents == 0
    assert read_metadata("out").checksum == "sha256:" + hashlib.sha256(Path("out.bin").read_bytes()).hexdigest()


@pytest.mark.usefixtures("sums")
def test_a_mask_without_its_metadata_is_refused():
    Path("out.meta.json").unlink()
    with pytest.raises(InputError, match=r"out\.mask is a loss mask, but no out\.meta\.json"):
        open_corpus(small_config("data.paths=[out]"))


def test_an_export_writes_chats_as_prepare_did(train, tmp_path):
    Path("own").mkdir()
    tokenizer_with_merges(Path("own/tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ bos_token }}" + TEMPLATE}
    save("own/tokenizer_config.json", json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    run(save_records([{"messages": CHAT[1:3]}] * 4), tokenizer="own", workers=1)
    keys = "model.layers=1 model.vocab_size=512 train.seq_len=64 train.steps=1 data.val_fraction=0 eval.every=0"
    train(1, f"{keys} data.paths=[{tmp_path}/out]")
    assert main(["export", "run", "--out", "model"]) == 0
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained("model")
    assert tokenizer.apply_chat_template(CHAT[1:3], return_dict=False) == stored_ids()[0][:-1]
