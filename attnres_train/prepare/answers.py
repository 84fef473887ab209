"""Finds what a model would have to generate in a chat: all from the end of the generation prompt to the turn's end."""

from collections.abc import Sequence
from typing import NamedTuple

from attnres_train.data.chat import Chat
from attnres_train.data.chat_template import (
    MARK,
    TAG,
    ChatTemplate,
    Field,
    marked,
    require_written,
    shared_start,
    without_prompt,
)
from attnres_train.data.tokenizer import Answers

_PLACEHOLDER = "~7f3a9~answer~"


class Answered(NamedTuple):
    """A document's text, and the characters that are scored."""

    text: str
    answers: Answers


def documents_of(chat: Chat, template: ChatTemplate) -> list[Answered]:
    """Returns the whole chat as one document, unless the template then leaves out what an answer needs.

    Some templates drop the reasoning of earlier turns, and some write the system prompt only when they ask for an
    answer. Such an answer gets a document of its own, which is the model's very prompt followed by that answer.
    """
    if not chat.scored:
        raise ValueError("no message has the role 'assistant' and the weight 1, so nothing would be scored")
    return template.in_its_dialect(chat, lambda dialect: _MarkedChat(dialect, template).documents())


class _MarkedChat:
    """Works on the text with marks, and takes them out last."""

    def __init__(self, chat: Chat, template: ChatTemplate) -> None:
        self._unmarked = chat
        self._chat, self._fields = marked(chat)
        self._template = template

    def documents(self) -> list[Answered]:
        whole = self._template.render(self._chat)
        if MARK.sub("", whole) != self._template.render(self._unmarked):
            return [self._alone_and_unmarked(turn) for turn in self._chat.scored]
        lost = [field for field in self._fields if field.mark not in whole]
        if any(not field.is_reasoning for field in lost):
            apart = self._chat.scored
            self._require_last_messages(whole)
        else:
            apart = [turn for turn in self._chat.scored if any(field.turn == turn for field in lost)]
        documents = [self._alone(turn) for turn in apart]
        if spans := [self._span(turn, whole) for turn in self._chat.scored if turn not in apart]:
            documents.append(_without_marks(whole, spans))
        return documents

    def _require_last_messages(self, whole: str) -> None:
        """What follows the last answer is in no prompt, but a message that the template drops is still a fault."""
        last = [field for field in self._fields if field.turn > self._chat.scored[-1] and not field.is_reasoning]
        require_written(self._chat, last, whole)

    def _alone(self, turn: int) -> Answered:
        ended = self._template.render(self._chat, turn + 1)
        prompt = self._prompt(turn)
        start, stop = self._span(turn, ended)
        anchor, header = _after_last_mark(prompt, [field for field in self._fields if field.mark in ended])
        # The part of the generation prompt that the answer does not begin with is left out.
        unmatched = len(header) - (start - _end_of(anchor, ended))
        context = prompt[: len(prompt) - unmatched]
        text = context + ended[start:stop]
        needed = [
            field for field in self._fields if field.turn == turn or (field.turn < turn and not field.is_reasoning)
        ]
        require_written(self._chat, needed, text)
        return _without_marks(text, [(len(context), len(text))])

    def _alone_and_unmarked(self, turn: int) -> Answered:
        """For a template that the marks mislead, as one does that compares two messages or parses a text."""
        self._alone(turn)  # which checks that nothing is left out
        prompt = self._template.render(self._unmarked, turn, with_prompt=True) if turn else ""
        ended = self._template.render(self._unmarked, turn + 1)
        if not (prompt and ended.startswith(prompt)):
            raise ValueError(f"the chat template does not show where message {turn + 1} begins")
        return Answered(ended, ((len(prompt), len(ended)),))

    def _span(self, turn: int, text: str) -> tuple[int, int]:
        """A turn starts where `text` parts from its prompt, and stops where it parts from the chat that it ends."""
        present = [field for field in self._fields if field.mark in text]
        if not any(field.turn == turn for field in present):
            require_written(self._chat, [field for field in self._fields if field.turn == turn], text)
        anchor, header = _after_last_mark(self._prompt(turn), present)
        start = _end_of(anchor, text)
        start += len(shared_start(header, text[start : start + len(header)]))

        anchor, ending = _after_last_mark(self._template.render(self._chat, turn + 1), present)
        stop = _end_of(anchor, text)
        ending = without_prompt(ending, header)
        closing = shared_start(ending, text[stop : stop + len(ending)])
        stop += len(closing)
        # Some templates close a turn differently when another follows, or only by opening the next.
        is_closed = closing[-1:].isspace() or (closing and closing == ending) or TAG.fullmatch(closing)
        if not is_closed and (tag := TAG.match(text, stop)):
            stop = tag.end()
        if stop <= start:
            raise ValueError(f"the chat template writes nothing for message {turn + 1}")
        return start, stop

    def _prompt(self, turn: int) -> str:
        """Where the template cannot be asked for one, the prompt is what it puts ahead of an answer's text."""
        messages = self._chat.messages[:turn]
        prompt = self._template.render(self._chat, turn, with_prompt=True) if turn else ""
        if turn and self._template.has_generation_prompt:
            return prompt
        # A question follows the answer, since some templates open reasoning only in the last turn.
        probe = [*messages, {"role": "assistant", "content": _PLACEHOLDER}, {"role": "user", "content": "?"}]
        ahead = self._template.render(self._chat._replace(messages=probe)).partition(_PLACEHOLDER)[0]
        return ahead if ahead.startswith(prompt) and ahead[len(prompt) :].strip() else prompt


def _after_last_mark(text: str, fields: Sequence[Field]) -> tuple[str, str]:
    """Returns the mark of the last of these fields in the text, and what follows it."""
    marks = {field.mark for field in fields}
    found = list(dict.fromkeys(mark for mark in MARK.findall(text) if mark in marks))
    anchor = found[-1] if found else ""
    return anchor, text[_end_of(anchor, text) :]


def _end_of(mark: str, text: str) -> int:
    return text.index(mark) + len(mark)


def _without_marks(text: str, spans: Sequence[tuple[int, int]]) -> Answered:
    answers = tuple((len(MARK.sub("", text[:start])), len(MARK.sub("", text[:stop]))) for start, stop in spans)
    return Answered(MARK.sub("", text), answers)
