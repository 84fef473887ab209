"""Turns the prompts of `generate` into the ids that the model's export would get for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from attnres_parallel.runtime.errors import InputError
from attnres_train.data.chat import is_label, read_chat

if TYPE_CHECKING:
    from attnres_train.data.tokenizer import Tokenizer


class Prompt(NamedTuple):
    """A text or a list of messages, as the user gave it."""

    content: str | list[Any]
    fields: dict[str, Any]  # the others of its line, such as `tools`
    place: str


def encode_prompts(
    prompts: Sequence[Prompt], tokenizer: Tokenizer, as_chats: bool
) -> tuple[Tokenizer, list[list[int]]]:
    """Returns the ids, and the tokenizer, which with chats also stops where the template closes a turn."""
    from attnres_train.data.chat_template import ChatTemplate

    template = ChatTemplate(tokenizer)
    start = list(tokenizer.start_ids)
    encoded = []
    has_chats = False
    for content, fields, place in prompts:
        if isinstance(content, str) and not as_chats:
            ids = tokenizer.ids_of(content)
            encoded.append(ids if ids[: len(start)] == start else start + ids)
            continue
        if not tokenizer.chat_template:
            raise InputError(f"{place} is a chat, but this model has no chat template. Give it a plain prompt.")
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        try:
            chat = read_chat(messages, {key: value for key, value in fields.items() if not is_label(key)})
            encoded.append(tokenizer.ids_of(template.prompt(chat)))  # the template writes any start token itself
        except ValueError as error:
            raise InputError(f"{place}: {error}. Correct the prompt.") from None
        has_chats = True
    closing_ids = template.closing_ids() if has_chats else []
    return replace(tokenizer, end_ids=(*tokenizer.end_ids, *closing_ids)), encoded
