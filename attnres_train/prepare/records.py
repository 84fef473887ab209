"""From a line or a row to its documents: a text, a chat, or a prompt with its answer."""

from collections.abc import Collection, Mapping
from typing import Any

from attnres_train.data.chat import CHAT_KEYS, Chat, is_empty, is_label, parsed, read_chat
from attnres_train.data.chat_template import ChatTemplate, LeftOutError
from attnres_train.data.tokenizer import Tokenizer
from attnres_train.data.tokenizer_files import TEMPLATE
from attnres_train.prepare.answers import Answered, documents_of

ANSWER_KEYS = ("completion", "answer", "response")
TEXT_KEY = "text"  # the default, which gives way to a chat in the same record


def has_answers(keys: Collection[str]) -> bool:
    return any(key in keys for key in CHAT_KEYS) or ("prompt" in keys and any(key in keys for key in ANSWER_KEYS))


class RecordFormat:
    """Raises ValueError for a record that cannot be used. No field of a record with answers is dropped unnamed."""

    def __init__(self, tokenizer: Tokenizer, text_key: str = TEXT_KEY, ignored_keys: Collection[str] = ()) -> None:
        self.template = ChatTemplate(tokenizer)
        self.text_key = text_key
        self.ignored_keys = ignored_keys
        self.has_written_chats = False
        self.unused_keys: set[str] = set()  # labels and copies, which the summary names

    def answered(self, record: Mapping[str, Any]) -> list[Answered] | None:
        """Returns None for a record that is plain text."""
        fields = {key: value for key, value in record.items() if key not in self.ignored_keys and value is not None}
        chosen = fields.get(self.text_key)
        is_chat = _is_list_of_objects(parsed(chosen) if self.text_key in CHAT_KEYS else chosen)
        if isinstance(chosen, str) and self.text_key != TEXT_KEY and not is_chat:
            return None
        keys = [self.text_key] if is_chat else CHAT_KEYS
        if key := next((key for key in keys if not is_empty(fields.get(key))), None):
            return self._chat(fields.pop(key), fields, first_scored=0)
        key = next((key for key in ANSWER_KEYS if not is_empty(fields.get(key))), None)
        if key and "prompt" in fields:
            return self._prompt_and_answer(fields.pop("prompt"), fields.pop(key), fields)
        if self.text_key not in fields and has_answers(record.keys() - set(self.ignored_keys)):
            raise ValueError("it needs messages, or a 'prompt' and an answer that is not empty")
        return None

    def _prompt_and_answer(self, prompt: Any, answer: Any, fields: dict[str, Any]) -> list[Answered]:
        if isinstance(prompt, list) or isinstance(answer, list):
            before = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
            after = answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]
            return self._chat(before + after, fields, first_scored=len(before))
        system = fields.pop("system", "")
        if not all(isinstance(text, str) for text in (system, prompt, answer)):
            raise ValueError("a 'prompt' and its answer must be texts, or lists of messages")
        for key in self._without_labels(fields, [prompt, answer]):
            raise ValueError(f"a prompt and its answer have no place for {key!r}. Leave it out with --ignore-key {key}")
        prompt = f"{system}\n\n{prompt}" if system else prompt
        return [Answered(prompt + answer, ((len(prompt), len(prompt) + len(answer)),))]

    def _chat(self, messages: Any, fields: dict[str, Any], first_scored: int) -> list[Answered]:
        chat = read_chat(messages, fields, self.ignored_keys, first_scored)
        variables = self._without_labels(chat.variables, [message["content"] for message in chat.messages])
        if self.text_key in variables:
            raise ValueError(
                f"it has both a chat and another {self.text_key!r}. Leave one of the two out with --ignore-key"
            )
        try:
            documents = documents_of(Chat(chat.messages, chat.scored, variables), self.template)
        except LeftOutError as error:
            way_out = f"Leave that out with --ignore-key {error.key}, or give" if error.key else "Give"
            raise ValueError(f"{error}. {way_out} the tokenizer a {TEMPLATE} that writes it") from None
        self.has_written_chats = True
        for key in {key for message in chat.messages for key in message if is_label(key)} - self.unused_keys:
            if key not in str(self.template.source):
                self.unused_keys.add(key)
        return documents

    def _without_labels(self, fields: Mapping[str, Any], texts: list[str]) -> dict[str, Any]:
        """Also takes out the fields that only repeat one of the texts, or all of them."""
        texts = [text.strip() for text in texts]
        kept = {}
        for key, value in fields.items():
            is_copy = isinstance(value, str) and (value.strip() in texts or all(text in value for text in texts))
            if is_label(key) or (is_copy and key in (self.text_key, "prompt", *ANSWER_KEYS)):
                self.unused_keys.add(key)
            elif not is_empty(value):
                kept[key] = value
        return kept


def _is_list_of_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(parsed(value[0]), dict)
