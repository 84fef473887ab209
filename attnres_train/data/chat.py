"""Brings the ways in which data sets write a chat into one form. A chat that cannot be used raises ValueError."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # a chat has the first, and templates get all three
CHAT_KEYS = ("messages", "conversations", "conversation")
# Keys that describe a record or a message, and that are not meant for the model.
_LABEL = re.compile(
    r"(.*_)?(u?u?id|idx|index)|__index_level_\d+__|(data_?)?source|dataset|url|meta(data)?|category|domain|task|"
    r"lang(uage)?|license|split|timestamp|created_at|model|parallel_tool_calls"
)
_ROLES = {
    **dict.fromkeys(["human"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "bot", "ai", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}


class Chat(NamedTuple):
    """Every message has a `role` and a text as its `content`. The arguments of tool calls are parsed."""

    messages: list[Message]
    scored: list[int]  # the numbers of the assistant's messages that are trained on
    variables: dict[str, Any]  # for the template, such as `tools`


def is_label(key: str) -> bool:
    return bool(_LABEL.fullmatch(key))


def is_empty(value: object) -> bool:
    """A table fills the fields that a row lacks with nulls, and data sets often do with empty values."""
    return value is None or value in ("", [], {})


def parsed(value: Any) -> Any:
    """Returns the list or object that a text holds as JSON, and any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(value)
    return value


def read_chat(messages: Any, fields: Mapping[str, Any], ignored: Collection[str] = (), first_scored: int = 0) -> Chat:
    """`fields` are the record's other ones. The `ignored` keys of messages are left out."""
    messages = parsed(messages)
    if not (isinstance(messages, list) and messages):
        raise ValueError("the messages must be a list of objects, each with a 'role' and a 'content'")
    chat = Chat([], [], {key: value for key, value in fields.items() if not is_empty(value)})
    if (system := chat.variables.pop("system", None)) is not None:
        message = _message({"role": "system", "content": system}, "'system'")
        if message != _message(messages[0], "message 1"):
            chat.messages.append(message)
    for number, given in enumerate(messages):
        message = _message(given, f"message {number + 1}", ignored)
        is_answer = message["role"] == "assistant"
        weight = message.pop("weight", is_answer)
        if weight not in (0, is_answer):
            raise ValueError(
                f"message {number + 1} has the weight {weight!r}, but a 'weight' must be 0, or 1 for the assistant"
            )
        if weight and number >= first_scored:
            chat.scored.append(len(chat.messages))
        chat.messages.append(message)

    options = parsed(chat.variables.pop("chat_template_kwargs", {}))
    if not isinstance(options, dict):
        raise ValueError("'chat_template_kwargs' must be an object")
    chat.variables.update({key: value for key, value in options.items() if value is not None})
    for key in ("tools", "documents"):
        if values := _objects(chat.variables.pop(key, []), repr(key)):
            chat.variables[key] = values
    return chat


def _message(given: Any, name: str, ignored: Collection[str] = ()) -> Message:
    given = parsed(given)
    if not isinstance(given, dict):
        raise ValueError(f"{name} must be an object with a 'role' and a 'content'")
    fields = {key: value for key, value in given.items() if key not in ignored and not is_empty(value)}
    role = fields.pop("role" if "role" in fields else "from", None)
    content = fields.pop("content" if "content" in fields else "value", "")
    if not isinstance(role, str) or not (fields or given.keys() & {"content", "value"}):
        raise ValueError("the messages must be a list of objects, each with a text under 'role' and 'content'")
    role = role.strip().lower()

    calls = _objects(fields.pop("tool_calls", []), f"'tool_calls' of {name}")
    calls += _objects(fields.pop("function_call", []), f"'function_call' of {name}")
    if role == "function_call":
        calls += _objects(content, name)
        content = ""
    role = _ROLES.get(role, role)
    thoughts = [fields.pop(key) for key in REASONING_KEYS if key in fields]
    if role == "tool" and not isinstance(content, str) and not _has_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        content, thought = _joined_parts(content, name)
        thoughts += [thought] if thought else []
    if not all(isinstance(text, str) for text in (content, *thoughts)):
        raise ValueError(f"the content and the reasoning of {name} must be texts")
    if len(set(thoughts)) > 1:
        raise ValueError(f"{name} has different reasoning under several of {', '.join(REASONING_KEYS)}")

    message = {"role": role, "content": content}
    if thoughts:
        message["reasoning_content"] = thoughts[0]
    if calls:
        message["tool_calls"] = [_tool_call(call, name) for call in calls]
    return message | fields


def _has_parts(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _joined_parts(parts: list[Any], name: str) -> tuple[str, str]:
    """Returns the text and the reasoning in a list of content parts."""
    text = thought = ""
    for part in parts:
        match part:
            case str():
                text += part
            case {"type": "text" | "input_text" | "output_text", "text": str(words)}:
                text += words
            case {"type": "thinking" | "reasoning"} if words := part.get("thinking") or part.get("text"):
                thought += "".join(_joined_parts(words if isinstance(words, list) else [words], name))
            case _:
                kind = part.get("type") if isinstance(part, dict) else part
                raise ValueError(f"{name} has a part of the type {kind!r:.40}, and only text can be trained on")
    return text, thought


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = parsed(value)
    values = [parsed(item) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in values):
        raise ValueError(f"{name} must be a list of JSON objects")
    return values


def _tool_call(given: dict[str, Any], name: str) -> dict[str, Any]:
    call = {key: value for key, value in given.items() if value is not None}
    function = call.pop("function", None) or {key: call.pop(key) for key in ("name", "arguments") if key in call}
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f"a tool call of {name} has no 'name'")
    for key in [*(call.keys() - {"type"}), *(function.keys() - {"name", "arguments"})]:
        if not is_label(key):
            raise ValueError(f"a tool call of {name} has the key {key!r}, besides its 'name' and 'arguments'")
    function = {"name": function["name"], "arguments": parsed(function.get("arguments") or {})}
    return {"type": "function"} | call | {"function": function}
