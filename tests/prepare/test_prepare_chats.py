"""What `prepare` scores of a chat, and that no field and no container changes that unnoticed."""

import json
from dataclasses import replace
from pathlib import Path

import pyarrow.feather
import pyarrow.parquet
import pytest

from attnres_parallel.runtime.errors import InputError
from attnres_train.data.chat_template import PLAIN_TEMPLATE
from attnres_train.data.load_tokenizer import load_tokenizer
from attnres_train.prepare.records import RecordFormat
from chat_templates import DEEPSEEK, LLAMA, MISTRAL, QWEN
from preparing import run, save

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("in_empty_folder")]

SPECIALS = {"bos_token": "<s>", "eos_token": "</s>"}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Today's."}}]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(**arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}}


RESULT = {"role": "tool", "content": "dry"}
SIMPLE = [user("Hi."), assistant("Hello.")]
CALLING = [user("Rain?"), assistant("", tool_calls=[call(town="Zürich")]), RESULT, assistant("No.")]


def documents(record, template=None, **options):
    tokenizer = replace(load_tokenizer("bytes"), chat_template=template, special_tokens=SPECIALS)
    return RecordFormat(tokenizer, **options).answered(record)


def scored(record, template=None, **options):
    return [[text[start:stop] for start, stop in spans] for text, spans in documents(record, template, **options)]


@pytest.mark.parametrize("template", [QWEN, LLAMA, DEEPSEEK, MISTRAL], ids=["qwen", "llama", "deepseek", "mistral"])
@pytest.mark.parametrize(
    "messages",
    [
        [user("<b>"), assistant(" <b> \n"), user("Again. "), assistant(""), user("And?"), assistant("<thing>")],
        [*CALLING, user("Sure?"), assistant("Yes."), user("Thanks.")],
    ],
    ids=["texts", "tools"],
)
def test_the_scored_characters_are_those_that_transformers_marks(template, messages):
    from transformers.utils.chat_template_utils import render_jinja_template

    theirs = list(messages)
    if template == DEEPSEEK and "tool_calls" in messages[1]:
        function = {"name": "weather", "arguments": '{"town": "Zürich"}'}
        theirs[1] = assistant(None, tool_calls=[{"function": function}])
    (text,), (spans,) = render_jinja_template(
        [theirs], TOOLS, chat_template=template, return_assistant_tokens_mask=True, **SPECIALS
    )
    assert documents({"messages": messages, "tools": TOOLS}, template) == [(text, tuple(spans))]


def test_the_plain_template_writes_what_transformers_would():
    from transformers.utils.chat_template_utils import render_jinja_template

    messages = [*CALLING, user("Why?"), assistant("So.", reasoning_content="Hm.")]
    ((text, _),) = documents({"messages": messages, "tools": TOOLS})
    assert [text] == render_jinja_template([messages], TOOLS, chat_template=PLAIN_TEMPLATE)[0]
    written_call = '<tool_call>{"name": "weather", "arguments": {"town": "Zürich"}}</tool_call>\n'
    assert scored({"messages": messages}) == [[written_call, "No.\n", "<think>Hm.</think>So.\n"]]


@pytest.mark.parametrize(
    "first", [assistant("15", reasoning_content="3 fives"), assistant("15", thinking="3 fives")], ids=["usual", "other"]
)
def test_reasoning_that_a_later_question_hides_gets_a_document_of_its_own(first):
    messages = [user("3 x 5?"), first, user("Plus 1?"), assistant("16", reasoning_content="one more")]
    assert scored({"messages": messages}, QWEN) == [
        ["<think>\n3 fives\n</think>\n\n15<|im_end|>\n"],
        ["<think>\none more\n</think>\n\n16<|im_end|>\n"],
    ]
    assert "fives" not in documents({"messages": messages}, QWEN)[1].text


def test_so_does_reasoning_within_the_content():
    messages = [user("A?"), assistant("<think>why</think>B"), *SIMPLE]
    assert "<think>why</think>B" in scored({"messages": messages}, QWEN)[0][0]


def test_a_system_prompt_that_is_written_only_for_an_open_question_is_kept():
    record = {"system": "Be brief.", "messages": [*SIMPLE, user("More."), assistant("No.")]}
    assert [text for text, _ in documents(record, MISTRAL)] == [
        "<s>[INST] Be brief.\nHi.[/INST] Hello.</s>",
        "<s>[INST] Hi.[/INST] Hello.</s>[INST] Be brief.\nMore.[/INST] No.</s>",
    ]
    assert scored(record, MISTRAL) == [[" Hello.</s>"], [" No.</s>"]]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}<assistant>", ["A<end>", "B<end>"]),
        (
            "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ '<stop>' if loop.last and not "
            "add_generation_prompt else '<end>' }}{% endfor %}{{ '<assistant>' if add_generation_prompt }}",
            ["A<end>", "B<stop>"],
        ),
    ],
    ids=["always prompts", "closes the last turn differently"],
)
def test_a_turn_is_scored_up_to_its_own_closing_token(template, expected):
    assert scored({"messages": [user("a"), assistant("A"), user("b"), assistant("B")]}, template) == [expected]


def test_a_turn_with_the_weight_0_is_only_context():
    assert scored({"messages": [user("1 + 1?"), assistant("3", weight=0), user("No."), assistant("2")]}) == [["2\n"]]


def test_a_system_prompt_goes_ahead_of_a_plain_prompt():
    assert documents({"system": "Brief.", "prompt": "2 =", "completion": " 2"}) == [("Brief.\n\n2 = 2", ((11, 13),))]


SHAREGPT_CALL = {"from": "function_call", "value": '{"name": "weather", "arguments": {"town": "Z\\u00fcrich"}}'}
OPENAI_CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"town":"Zürich"}'}}
SPELLINGS = {
    "sharegpt": {
        "conversations": [
            {"from": "human", "value": "Rain?"},
            SHAREGPT_CALL,
            {"from": "observation", "value": "dry"},
            {"from": "gpt", "value": "No."},
        ],
        "tools": json.dumps(TOOLS),
    },
    "openai": {
        "messages": [
            user([{"type": "text", "text": "Ra"}, {"type": "text", "text": "in?"}]),
            assistant(None, tool_calls=[OPENAI_CALL], refusal=None),
            RESULT | {"tool_call_id": "c1", "name": "weather"},
            assistant([{"type": "text", "text": "No."}], tool_calls=[]),
        ]
    },
    "a prompt and its completion": {"prompt": CALLING[:1], "completion": CALLING[1:]},
    "labels and copies": {"id": 7, "prompt": "Rain?", "text": "Rain? dry No.", "messages": json.dumps(CALLING)},
}


@pytest.mark.parametrize("template", [QWEN, LLAMA, DEEPSEEK, None], ids=["qwen", "llama", "deepseek", "plain"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_of_a_chat_gives_the_same_document(name, template):
    record = {"tools": TOOLS} | SPELLINGS[name]
    assert documents(record, template) == documents({"tools": TOOLS, "messages": CALLING}, template)


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        ({"messages": SIMPLE, "rejected": "Go."}, QWEN, "leaves out 'rejected'.*--ignore-key rejected"),
        ({"messages": SIMPLE, "add_generation_prompt": True}, QWEN, "leaves out 'add_generation_prompt'"),
        ({"messages": [user("Hi.", name="Ann"), SIMPLE[1]]}, DEEPSEEK, "leaves out 'name'"),
        ({"messages": [SIMPLE[0], assistant("B", reasoning_content="r")]}, LLAMA, "'reasoning_content' of message 2"),
        ({"messages": [SIMPLE[0], assistant("B", tool_calls=[call()])]}, LLAMA, "'content' of message 2"),
        ({"messages": [{"role": "developer", "content": "Once."}, *SIMPLE]}, MISTRAL, r"out .* 1 \(developer\)"),
        ({"messages": [{"role": "asistant", "content": "A"}, *SIMPLE]}, QWEN, r"1 \(asistant\) must have one of"),
        ({"messages": SIMPLE, "tools": TOOLS}, "{{ messages | map(attribute='content') | join }}", "out 'tools'"),
        ({"messages": [SIMPLE[0], assistant("", tool_calls=[call()] * 2)]}, LLAMA, "One call at a time"),
        ({"messages": SIMPLE}, "{{ 1 / (messages | length - 2) }}", "ZeroDivisionError"),
        ({"messages": [user([{"type": "image_url"}]), SIMPLE[1]]}, None, "part of the type 'image_url'"),
        ({"messages": [SIMPLE[0], assistant("B", weight=0.5)]}, None, "weight 0.5"),
        ({"messages": SIMPLE, "text": "Something else."}, None, "both a chat and another 'text'"),
        ({"prompt": "a", "completion": "b", "tools": TOOLS}, None, "no place for 'tools'"),
    ],
)
def test_a_field_that_would_be_lost_is_refused_by_name(record, template, message):
    with pytest.raises(ValueError, match=message):
        documents(record, template)


def test_keys_can_be_left_out_on_purpose_and_a_templates_own_are_used():
    record = {"messages": [SIMPLE[0], assistant("Hello.", reasoning_content="r")], "score": 3}
    assert documents(record, LLAMA, ignored_keys=["score", "reasoning_content"]) == documents(
        {"messages": SIMPLE}, LLAMA
    )
    record = {"chosen": SIMPLE, "chat_template_kwargs": {"effort": "low"}}
    assert documents(record, "{{ effort }}" + LLAMA, text_key="chosen")[0].text.startswith("low<s>")


def test_a_broken_template_is_no_fault_of_a_record():
    with pytest.raises(InputError, match="has an error in line 2"):
        documents({"messages": SIMPLE}, "\n{% if %}")


def test_every_container_gives_the_same_tokens(capsys):
    from datasets import Dataset

    records = [
        {"id": "a", "tools": TOOLS, "messages": CALLING},
        {"id": "b", "messages": [SIMPLE[0], assistant(None, tool_calls=[call(day=3)])]},
        {"id": "c", "messages": [user("1?"), assistant("0", weight=0), user("2?"), assistant("2", reasoning="r")]},
        {"id": "d", "prompt": "2 + 2 =", "completion": " 4"},
        {"id": "e", "text": "Plain."},
    ]
    expected = run(save("a.jsonl", "".join(json.dumps(record) + "\n" for record in records)), workers=1)
    assert "only label or repeat a record: id" in capsys.readouterr().err
    table = pyarrow.Table.from_struct_array(pyarrow.array(records))
    pyarrow.parquet.write_table(table, "a.parquet")
    pyarrow.feather.write_feather(table, "a.feather")
    pyarrow.feather.write_feather(table, "a.arrow")
    Dataset.from_json("a.jsonl", cache_dir=str(Path("cache").absolute())).save_to_disk("saved")
    for name in ("a.parquet", "a.feather", "a.arrow", "saved"):
        assert run(name, workers=1) == expected, name
