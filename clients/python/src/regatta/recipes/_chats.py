"""Turns a chat into tokens by its model's own template, and finds the assistant's tokens.

Few templates mark the assistant's turns. So each turn is found by what changes in the rendered text
when its content is replaced.
"""

import os.path
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from regatta._loop.errors import Unfit

# The label of a token that is not trained on.
IGNORED = -100
# A character for private use, which no content starts or ends with.
_MARK = "\U000f0000"
# Other spellings of the assistant's role. They are refused, as their turns would be left untrained.
_OTHER_NAMES = ("assistant", "gpt", "model", "bot")

Chat = Sequence[Mapping[str, Any]]


class ChatEncoder:
    """Attributes:
    end_of_turn: The special token with which the template ends an assistant's turn, if any.
    """

    def __init__(self, tokenizer: Any, stop_tokens: Sequence[int]) -> None:
        if not tokenizer.chat_template:
            raise Unfit(
                "the data has chats, and the model has no chat template. Take its instruction-"
                "tuned version, or name a column of plain text in data.dataset.text."
            )
        self._tokenizer, self._stop_tokens = tokenizer, stop_tokens
        added = tokenizer.added_tokens_decoder
        self._special = {number for number, token in added.items() if token.special}
        _, labels = self._encode([{"role": r, "content": "a"} for r in ("user", "assistant")], None)
        last = next((label for label in reversed(labels) if label != IGNORED), None)
        self.end_of_turn: int | None = last if last in self._special else None

    def encode(self, chat: Any, tools: Any = None) -> tuple[list[int], list[int]]:
        """The tokens, and their labels."""
        if not isinstance(chat, list) or not all(_is_message(message) for message in chat):
            raise Unfit(
                'data.dataset.text: a chat must be a list of messages, each with a "role" and a '
                '"content". Rename keys such as "from" and "value".'
            )
        chat, tools = _without_nulls(chat), _without_nulls(tools)
        roles = {message["role"] for message in chat}
        if any(role.strip(" .").lower() in _OTHER_NAMES for role in roles - {"assistant"}):
            raise Unfit('data.dataset.text: write the role of the model\'s turns as "assistant".')
        if "assistant" not in roles:
            return [], []
        ids, labels = self._encode([{"content": ""} | message for message in chat], tools)
        # An adapter is opened with its base's generation config, and must learn to emit one of that
        # config's stop tokens.
        stops = self._stop_tokens
        if stops and self.end_of_turn not in stops and chat[-1]["role"] == "assistant":
            for end in range(len(labels), 0, -1):
                if labels[end - 1] != IGNORED:
                    return [*ids[:end], stops[0]], [*labels[:end], stops[0]]
        return ids, labels

    def _render(self, chat: Chat, tools: Any) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(chat, tools=tools, tokenize=False))
        except TemplateError as error:
            raise Unfit("the model's chat template refuses a chat of the data") from error

    def _span_of(self, chat: Chat, tools: Any, text: str, turn: int) -> tuple[int, int]:
        """Where that turn's content lies in `text`."""
        marked = self._render(
            [*chat[:turn], {**chat[turn], "content": _MARK}, *chat[turn + 1 :]], tools
        )
        start = len(os.path.commonprefix([text, marked]))
        rest = len(os.path.commonprefix([text[start:][::-1], marked[start:][::-1]]))
        return start, len(text) - rest

    def _encode(self, chat: Chat, tools: Any) -> tuple[list[int], list[int]]:
        text = self._render(chat, tools)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, places = encoded["input_ids"], encoded["offset_mapping"]
        labels = [IGNORED] * len(ids)
        for turn, message in enumerate(chat):
            if message["role"] != "assistant":
                continue
            start, end = self._span_of(chat, tools, text, turn)
            last = turn + 1 == len(chat)
            limit = len(text) if last else self._span_of(chat, tools, text, turn + 1)[0]
            # The turn goes on through any tool calls, to the special token that closes it.
            closers = (
                (ids[at] not in self._stop_tokens, to)
                for at, (begin, to) in enumerate(places)
                if end <= begin < limit and ids[at] in self._special
            )
            end = min(closers, default=(False, end))[1]
            for at, (begin, to) in enumerate(places):
                if to > start and begin < end:
                    labels[at] = ids[at]
        return ids, labels


def _is_message(message: object) -> bool:
    return (
        isinstance(message, dict)
        and isinstance(message.get("role"), str)
        and (isinstance(message.get("content"), str) or bool(message.get("tool_calls")))
    )


def _without_nulls(value: Any) -> Any:
    """Removes null fields. A table gives every message and tool call all the fields that any of
    them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
