"""Records of which only the answers are scored: a prompt with its answer, or a chat."""

from collections.abc import Mapping
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

import jinja2

from attnres_train.data.load_tokenizer import with_chat_template
from attnres_train.data.tokenizer import Answers

_ANSWER_KEYS = ("completion", "answer", "response")
_MARK = "\ue000\ue001"  # private characters, which stand in for an answer to show where a template puts it
_PLAIN_TEMPLATE = "{role}: {content}\n"


class Answered(NamedTuple):
    """A document's text, and the characters that are scored."""

    text: str
    answers: Answers


def has_answers(keys: Any) -> bool:
    return "messages" in keys or ("prompt" in keys and any(key in keys for key in _ANSWER_KEYS))


class Formatter:
    """Writes chats with the tokenizer's chat template, or without one as lines of `role: content`."""

    def __init__(self, tokenizer_name: str) -> None:
        self._name = tokenizer_name

    def __call__(self, record: Mapping[str, Any]) -> Answered:
        """Raises ValueError for a record that cannot be used."""
        if record.get("messages") is not None:
            return self._chat(record["messages"], first=0)
        key = next((key for key in _ANSWER_KEYS if key in record), "completion")
        prompt, answer = record.get("prompt"), record.get(key)
        if isinstance(prompt, list) and isinstance(answer, list):
            return self._chat(prompt + answer, first=len(prompt))
        if not (isinstance(prompt, str) and isinstance(answer, str) and answer):
            raise ValueError(f"'prompt' and {key!r} must be texts, or lists of messages, and {key!r} not empty")
        return Answered(prompt + answer, ((len(prompt), len(prompt) + len(answer)),))

    def _chat(self, messages: Any, first: int) -> Answered:
        """The assistant's turns from message `first` on are scored, with what closes each."""
        is_sound = isinstance(messages, list) and all(
            isinstance(each, dict) and all(isinstance(each.get(key), str) for key in ("role", "content"))
            for each in messages
        )
        if not is_sound:
            raise ValueError("the messages must be a list of objects, each with a text under 'role' and 'content'")
        text = self._render(messages)
        answers = []
        for turn, message in enumerate(messages[first:], first):
            if message["role"] == "assistant":
                marked = [*messages[:turn], message | {"content": _MARK}, *messages[turn + 1 :]]
                before, found, after = self._render(marked).partition(_MARK)
                closing = self._render(marked[: turn + 1]).partition(_MARK)[2]
                if not found:
                    raise ValueError(f"the chat template leaves out message {turn + 1}")
                start = _shared_length(before, text)
                stop = len(text) - _shared_length(after[::-1], text[start:][::-1])
                answers.append((start, stop + _shared_length(closing, text[stop:])))
        if not answers:
            raise ValueError("no message has the role 'assistant', so nothing would be scored")
        return Answered(text, tuple(answers))

    def _render(self, messages: list[dict[str, Any]]) -> str:
        if not self._templated:
            return "".join(_PLAIN_TEMPLATE.format(role=each["role"], content=each["content"]) for each in messages)
        try:
            return str(self._templated.apply_chat_template(messages, tokenize=False))
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template refuses it: {error}") from None

    @cached_property
    def _templated(self) -> Any:
        return with_chat_template(self._name)


def _shared_length(one: str, other: str) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071 - these are no paths
