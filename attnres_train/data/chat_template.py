"""Writes a chat as text, and finds out what the template makes of each field.

Templates are programs: they trim, reorder and drop what they are given. So a copy of the chat is written with a
mark at the end of each field, and the marks show where the fields went.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cache
from os.path import commonprefix
from typing import Any, NamedTuple, TypeVar

import jinja2

from attnres_parallel.runtime.errors import InputError
from attnres_train.data.chat import REASONING_KEYS, Chat, Message, is_label
from attnres_train.data.tokenizer import Tokenizer
from attnres_train.data.tokenizer_files import TEMPLATE

Result = TypeVar("Result")

# For a tokenizer without a template: lines of `role: content`.
PLAIN_TEMPLATE = """\
{%- if tools %}{{ 'tools: ' + tools | tojson + '\\n' }}{% endif %}
{%- for message in messages %}
    {{- message.role + ': ' }}
    {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
    {{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}"""

MARK = re.compile(r"~7f3a9~\d+~")
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # how templates spell their special tokens
_OPEN_TAG = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*)\Z")
_SWITCHES = ("</tool_response>", "/think", "/nothink", "/no_think")  # templates look for these at the end of a text
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")  # a template may name others
# Arguments of transformers' function, which a record must not set.
_RESERVED = ("messages", "conversations", "chat_template", "add_generation_prompt", "continue_final_message")


class LeftOutError(ValueError):
    """The template does not write a field."""

    def __init__(self, what: str, key: str | None = None) -> None:
        super().__init__(f"the chat template leaves out {what}")
        self.key = key  # by which the field can be left out on purpose


class Field(NamedTuple):
    """A text of a message, and the mark that follows it."""

    turn: int
    key: str  # `content`, `tool_calls`, `reasoning_content`, or `think` for reasoning within the content
    mark: str

    @property
    def is_reasoning(self) -> bool:
        return self.key in ("reasoning_content", "think")


def marked(chat: Chat) -> tuple[Chat, list[Field]]:
    fields: list[Field] = []

    def mark(text: str, turn: int, key: str, even_if_empty: bool = False) -> str:
        body = text.rstrip()
        body = next((body.removesuffix(switch).rstrip() for switch in _SWITCHES if body.endswith(switch)), body)
        if not body.removeprefix("<think>").strip() and not even_if_empty:
            return text
        fields.append(Field(turn, key, f"~7f3a9~{len(fields)}~"))
        return body + fields[-1].mark + text[len(body) :]

    messages = []
    for turn, message in enumerate(chat.messages):
        content = message["content"] or ""
        thought, tag, answer = content.rpartition("</think>") if message["role"] == "assistant" else ("", "", content)
        is_plain_answer = message["role"] == "assistant" and "tool_calls" not in message
        copy: Message = message | {
            "content": mark(thought, turn, "think") + tag + mark(answer, turn, "content", is_plain_answer)
        }
        if message["content"] is None:
            copy["content"] = None
        if "reasoning_content" in message:
            copy["reasoning_content"] = mark(message["reasoning_content"], turn, "reasoning_content")
        if "tool_calls" in message:
            names = [mark(call["function"]["name"], turn, "tool_calls") for call in message["tool_calls"]]
            copy["tool_calls"] = [
                _with(call, name=name) for call, name in zip(message["tool_calls"], names, strict=True)
            ]
        messages.append(copy)
    return chat._replace(messages=messages), fields


def require_written(chat: Chat, fields: Collection[Field], text: str) -> None:
    for field in fields:
        if field.mark not in text:
            message = f"message {field.turn + 1} ({chat.messages[field.turn]['role']})"
            if field.key == "think":
                raise LeftOutError(f"the reasoning in the content of {message}")
            raise LeftOutError(f"{field.key!r} of {message}", field.key if field.is_reasoning else None)


def shared_start(one: str, other: str) -> str:
    """Returns what two texts begin with. Two different tags share nothing."""
    shared = commonprefix([one, other])  # noqa: RUF071 - these are no paths
    return shared if shared == one else _OPEN_TAG.sub("", shared)


def without_prompt(ending: str, header: str) -> str:
    """Some templates end every chat with the generation prompt. `header` follows a question, and `ending` an answer."""
    tags = list(TAG.finditer(header))  # the first one closes the question
    if len(tags) > 1 and ending.endswith(header):
        return ending[: len(ending) - len(header) + tags[1].start()]
    return ending


def _with(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | changes}


class ChatTemplate:
    """A tokenizer's chat template, or the plain one. A chat that it cannot write raises ValueError."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.source = tokenizer.chat_template or PLAIN_TEMPLATE
        self.has_generation_prompt = "add_generation_prompt" in str(self.source)

    def render(self, chat: Chat, count: int | None = None, with_prompt: bool = False) -> str:
        """Writes the first `count` messages. `with_prompt` adds what asks the model for an answer."""
        messages = [
            dict.fromkeys(REASONING_KEYS, message["reasoning_content"]) | message
            if "reasoning_content" in message
            else message
            for message in chat.messages[:count]
        ]
        source = self._source_for(chat)
        variables = {key: value for key, value in chat.variables.items() if key in source and key not in _RESERVED}
        variables |= {**self._tokenizer.special_tokens, "add_generation_prompt": with_prompt}
        try:
            if source == PLAIN_TEMPLATE:
                return _plain_template().render(messages=messages, **variables)
            from transformers.utils.chat_template_utils import render_jinja_template

            return str(render_jinja_template([messages], chat_template=source, **variables)[0][0])
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"The chat template of {self._tokenizer.name} has an error in line {error.lineno}: {error.message} "
                "Correct it."
            ) from None
        except ImportError:
            raise InputError("A chat template needs the hf extra: pip install '.[hf]' in a checkout") from None
        except Exception as error:  # a template runs any operation on a record's values
            cause = error if type(error) is jinja2.TemplateError else f"{type(error).__name__}: {error}"
            raise ValueError(f"the chat template refuses it: {str(cause).rstrip('.')}") from None

    def in_its_dialect(self, chat: Chat, write: Callable[[Chat], Result]) -> Result:
        """Calls `write` with the first spelling of the chat's tool calls that the template can handle."""
        self._require_known_roles(chat)
        errors = []
        for dialect in _dialects(chat):
            try:
                self._require_json_arguments(dialect)
                self._require_other_keys_used(dialect)
                return write(dialect)
            except ValueError as error:
                errors.append(error)
        # A TypeError mostly means that the spelling was the wrong one, which says nothing about the record.
        raise min(errors, key=lambda error: "TypeError" in str(error))

    def prompt(self, chat: Chat) -> str:
        """Returns the text from which a model writes the next answer."""

        def write(dialect: Chat) -> str:
            copy, fields = marked(dialect)
            needed = [field for field in fields if not field.is_reasoning]
            require_written(dialect, needed, self.render(copy, with_prompt=True))
            return self.render(dialect, with_prompt=True)

        return self.in_its_dialect(chat, write)

    def closing_ids(self) -> list[int]:
        """Returns the tokens with which the template ends an answer or a tool call."""
        backend = self._tokenizer.backend
        if backend is None or self.source == PLAIN_TEMPLATE:
            return []
        question: Message = {"role": "user", "content": "Why?"}
        answer: Message = {"role": "assistant", "content": "Because."}
        call = {"type": "function", "id": "123456789", "function": {"name": "look", "arguments": {}}}
        endings = []  # each with whether a token that is not special may end it
        header = ""
        with suppress(ValueError):
            header = self.render(Chat([question], [], {}), with_prompt=True).partition(question["content"])[2]
            last = self.render(Chat([question, answer], [], {})).partition(answer["content"])[2]
            last = without_prompt(last, header)
            endings.append((last, True))
            followed = self.render(Chat([question, answer, question], [], {})).partition(answer["content"])[2]
            endings.append((shared_start(last, followed), True))
        with suppress(ValueError):
            calling = Chat([question, answer | {"content": "", "tool_calls": [call]}], [], {})
            endings.append((without_prompt(self.in_its_dialect(calling, self.render), header), False))
        added = backend.get_added_tokens_decoder()
        found = [
            number
            for text, takes_any in endings
            for number, token in sorted(added.items())
            if token.content.strip() and text.rstrip().endswith(token.content) and (takes_any or token.special)
        ]
        return list(dict.fromkeys(found))

    def _source_for(self, chat: Chat) -> str:
        if isinstance(self.source, str):
            return self.source
        name = "tool_use" if "tools" in chat.variables and "tool_use" in self.source else "default"
        if name not in self.source:
            raise InputError(f"{self._tokenizer.name} has no default chat template. Give it a {TEMPLATE}.")
        return self.source[name]

    def _require_known_roles(self, chat: Chat) -> None:
        """Many templates write any role, so an answer under a misspelt one would go unscored."""
        for number, role in enumerate((message["role"] for message in chat.messages), start=1):
            if role not in _ROLES and not re.search(rf"['\"]{re.escape(role)}['\"]", self._source_for(chat)):
                raise ValueError(f"message {number} ({role}) must have one of the roles {', '.join(_ROLES)}")

    def _require_json_arguments(self, chat: Chat) -> None:
        """A template that expects the arguments as a text would print an object in Python's notation."""
        calls = [call for message in chat.messages for call in message.get("tool_calls", [])]
        objects = [value for call in calls if (value := call["function"]["arguments"]) and isinstance(value, dict)]
        if objects and str(objects[0]) in self.render(chat) and str(objects[0]) not in json.dumps(chat):
            raise ValueError("the chat template refuses it: TypeError: it needs the arguments as a text")

    def _require_other_keys_used(self, chat: Chat) -> None:
        """A key that is no text of a message is used if the chat reads differently without it."""
        candidates = {}
        for key, value in chat.variables.items():
            # A switch may have the value that is its default anyway.
            if not (isinstance(value, bool) and key not in _RESERVED and key in self._source_for(chat)):
                others = {name: other for name, other in chat.variables.items() if name != key}
                candidates[key] = chat._replace(variables=others)
        for message in chat.messages:
            for key in message.keys() - {"role", "content", "reasoning_content", "tool_calls"}:
                if not is_label(key) and (key, message["role"]) != ("name", "tool"):
                    without = [{name: value for name, value in old.items() if name != key} for old in chat.messages]
                    candidates[key] = chat._replace(messages=without)
        text = self.render(chat) if candidates else ""
        for key, other in sorted(candidates.items()):
            try:
                is_unused = self.render(other) == text
            except ValueError:
                is_unused = False
            if is_unused:
                raise LeftOutError(repr(key), key)


def _dialects(chat: Chat) -> Iterator[Chat]:
    """Templates want a tool call's arguments as an object or as JSON, and its missing content as empty or as null."""
    yield chat
    if not any("tool_calls" in message for message in chat.messages):
        return
    for as_text, no_content in [(True, ""), (False, None), (True, None)]:
        messages = [dict(message) for message in chat.messages]
        for message in (message for message in messages if "tool_calls" in message):
            message["content"] = message["content"] or no_content
            if as_text:
                message["tool_calls"] = [
                    _with(call, arguments=_as_json(call["function"]["arguments"])) for call in message["tool_calls"]
                ]
        yield chat._replace(messages=messages)


def _as_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@cache
def _plain_template() -> jinja2.Template:
    """It gives the text that transformers would, and does without that library."""
    environment = jinja2.Environment()
    environment.filters["tojson"] = _as_json
    return environment.from_string(PLAIN_TEMPLATE)
