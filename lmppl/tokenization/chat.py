"""Render a conversation with a chat template, and locate the spans of the assistant's turns."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import product

from lmppl.data.conversations import REASONING_FIELDS, get_reasoning, is_scored
from lmppl.data.documents import BadValueError, Document, Message, Span, TextSegment
from lmppl.tokenization.base import Tokenizer
from lmppl.tokenization.turn_text import REASONING_TAG, find_text_spans

_PLACEHOLDER = "\U000f1e57"  # a private-use character, substituted for a turn's content
_MARKER = r"(<[^<>\s]+>|\[/?[A-Z_]+\])"
_CLOSING_MARKER, _LAST_MARKER = re.compile(rf"\s?{_MARKER}"), re.compile(rf"{_MARKER}\Z")
_PARTIAL_MARKER = re.compile(r"(<[^<>\s]*|\[/?[A-Z_]*)\Z")
TEMPLATE_DATE = datetime(2024, 7, 26)  # replaces the current date in templates; Llama 3's default


def with_fixed_date(template: str) -> str:
    """Prepend a constant `strftime_now` macro, so that a conversation's score does not depend on the date."""
    if "strftime_now" not in template:
        return template
    codes: dict[str, object] = {f"%{code}": f"{TEMPLATE_DATE:%{code}}" for code in "aAbBcdHIjmMpSwxXyYzZ"}
    codes |= {
        "%-d": TEMPLATE_DATE.day,
        "%e": TEMPLATE_DATE.day,
        "%-m": TEMPLATE_DATE.month,
        "%F": TEMPLATE_DATE.date(),
    }
    filters = "".join(f" | replace('{code}', '{value}')" for code, value in codes.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}" + template


def render_conversation(document: Document, tokenizer: Tokenizer) -> TextSegment:
    """Render `document` with the first message format for which the template preserves every turn."""
    assert document.messages is not None
    errors: list[BadValueError] = []
    # Templates read reasoning from different fields.
    reasoning_fields = REASONING_FIELDS if any(map(get_reasoning, document.messages)) else ()
    for reasoning_field, convert_message in product((None, *reasoning_fields), _MESSAGE_CONVERTERS):
        messages = [_move_reasoning(message, reasoning_field) for message in document.messages]
        try:
            return _ConversationRenderer(document, messages, tokenizer, convert_message).build_segment()
        except BadValueError as error:
            errors.append(error)
    dropped_reasoning = next((error for error in errors if isinstance(error, _DroppedReasoningError)), None)
    raise document.create_error(
        f"the chat template of {tokenizer.name} {str(dropped_reasoning or errors[0]).rstrip('.')}. "
        f"{'Remove it, or use' if dropped_reasoning else 'Use'} a model whose template supports it."
    )


class _DroppedReasoningError(BadValueError):
    """The template does not render a turn's reasoning field."""


class _ConversationRenderer:
    """Locates assistant turns, which most templates do not mark, by diffing against a placeholder rendering."""

    def __init__(
        self,
        document: Document,
        messages: list[Message],
        tokenizer: Tokenizer,
        convert_message: Callable[[Message], Message],
    ) -> None:
        self.document, self.tokenizer, self.convert_message = document, tokenizer, convert_message
        self.messages = messages
        self.text = self.render_messages(self.messages)

    def render_messages(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        unweighted = [{key: v for key, v in message.items() if key != "weight"} for message in messages]
        return self.tokenizer.render_chat(
            list(map(self.convert_message, unweighted)),
            self.document.tools,
            add_generation_prompt,
            **self.document.template_variables or {},
        )

    def build_segment(self) -> TextSegment:
        self._validate_context_turns()
        spans, markers, end = [], [], 0
        for index, message in enumerate(self.messages):
            if message["role"] != "assistant":
                continue
            start, end = (
                self._find_tool_call_span(index, end)
                if message.get("tool_calls")
                else self._find_turn_span(index)
            )
            self._validate_assistant_turn(index, self.text[start:end])
            has_markup = self.text[start:end] != message["content"]
            opening_markers = self._find_opening_markers(index, start) if is_scored(message) else []
            # The turn may share its first characters, such as `<think>`, with the placeholder's markup.
            text_start = opening_markers[0][0] if opening_markers and has_markup else start
            self._validate_reasoning(index, self.text[text_start:end])
            if is_scored(message):
                spans += find_text_spans(message, self.text, text_start, end)
                markers += [*opening_markers, (start, end), *self._find_closing_markers(end)]
        return TextSegment(self.document, self.text, spans=spans, markers=markers)

    def _find_opening_markers(self, index: int, start: int) -> list[Span]:
        """Return the span that the model generates between its prompt and the content, such as a channel name."""
        previous_messages = self.messages[:index]
        prompt = (
            self.render_messages(previous_messages, add_generation_prompt=True) if previous_messages else None
        )
        if prompt is None or not self.text.startswith(prompt) or not self.text[len(prompt) : start].strip():
            return []
        # If the template has no generation prompt, that span is the turn's header.
        return [] if prompt == self.render_messages(previous_messages) else [(len(prompt), start)]

    def _find_closing_markers(self, end: int) -> list[Span]:
        match = _CLOSING_MARKER.match(self.text, end)
        return [match.span()] if match and self.tokenizer.token_to_id(match[1]) is not None else []

    def _split_at_placeholder(self, index: int, next_messages: Sequence[Message]) -> tuple[str, str]:
        """Render a placeholder as turn `index`, and return the text before and after it."""
        turn = {"role": "assistant", "content": _PLACEHOLDER}
        before, separator, after = self.render_messages(
            [*self.messages[:index], turn, *next_messages]
        ).partition(_PLACEHOLDER)
        if not separator:
            raise BadValueError(f"drops turn {index + 1}")
        return before, after

    def _find_turn_span(self, index: int) -> Span:
        before, after = self._split_at_placeholder(index, self.messages[index + 1 :])
        start = count_common_prefix_chars(self.text, before)
        return start, len(self.text) - count_common_prefix_chars(self.text[start:][::-1], after[::-1])

    def _find_tool_call_span(self, index: int, offset: int) -> Span:
        """Locate turn `index` by rendering only up to it: a later tool result would require the original call."""
        before, after = self._split_at_placeholder(index, [])
        message = self.messages[index]
        without_reasoning = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
        # A template may omit the reasoning once a later turn follows.
        for turn in (message, without_reasoning):
            rendered = self.render_messages([*self.messages[:index], turn])
            body = rendered[_find_marker_start(rendered, count_common_prefix_chars(rendered, before)) :]
            body = body.removesuffix(after) if body.endswith(after) else _LAST_MARKER.sub("", body.rstrip())
            if (start := self.text.find(body, offset)) >= 0:
                return start, start + len(body)
        raise BadValueError(f"alters turn {index + 1}")

    def _validate_assistant_turn(self, index: int, rendered_turn: str) -> None:
        message = self.messages[index]
        parts = REASONING_TAG.split(message["content"])
        if not self._is_last_answer(index):
            parts = parts[-1:]  # many templates omit the reasoning of earlier turns, as servers do
        if not all(call["function"]["name"] in rendered_turn for call in message.get("tool_calls", ())):
            raise BadValueError(f"drops the tool call of turn {index + 1}")
        if not all(_normalize_text(part) in _normalize_text(rendered_turn) for part in parts):
            raise BadValueError(f"alters turn {index + 1}")

    def _validate_reasoning(self, index: int, rendered_turn: str) -> None:
        """Raise unless the turn's reasoning is rendered, or is omitted only because a later answer follows."""
        reasoning = _normalize_text(get_reasoning(self.messages[index]))
        if not reasoning:
            return
        # A placeholder shows that the field itself is rendered, also if the content repeats the reasoning.
        turn = {
            key: _PLACEHOLDER if key in REASONING_FIELDS else v for key, v in self.messages[index].items()
        }
        is_omitted = self._is_last_answer(index) and reasoning not in _normalize_text(rendered_turn)
        if is_omitted or _PLACEHOLDER not in self.render_messages([*self.messages[:index], turn]):
            raise _DroppedReasoningError(f"drops the reasoning of turn {index + 1}")

    def _is_last_answer(self, index: int) -> bool:
        return all(message["role"] != "assistant" for message in self.messages[index + 1 :])

    def _validate_context_turns(self) -> None:
        placeholders = {
            i: f"{_PLACEHOLDER}{i}{_PLACEHOLDER}"
            for i, m in enumerate(self.messages)
            if m["role"] != "assistant"
        }
        rendered = self.render_messages(
            [
                {**m, "content": placeholders[i]} if i in placeholders else m
                for i, m in enumerate(self.messages)
            ]
        )
        for index, placeholder in placeholders.items():
            if self.messages[index]["content"] and placeholder not in rendered:
                raise BadValueError(f"drops turn {index + 1}, of the role {self.messages[index]['role']}")


def _keep_message(message: Message) -> Message:
    return message


def _convert_content_to_parts(message: Message) -> Message:
    """Wrap the content in a list of parts, as multimodal templates expect."""
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _serialize_tool_arguments(message: Message) -> Message:
    """Serialize tool call arguments to JSON strings, as DeepSeek's templates expect."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


_MESSAGE_CONVERTERS = (_keep_message, _convert_content_to_parts, _serialize_tool_arguments)


def _move_reasoning(message: Message, field: str | None) -> Message:
    """Return `message` with its reasoning under `field`, or unchanged if `field` is None."""
    if field is None or not (reasoning := get_reasoning(message)):
        return message
    return {key: value for key, value in message.items() if key not in REASONING_FIELDS} | {field: reasoning}


def _normalize_text(text: str) -> str:
    return "".join(text.casefold().split())


def count_common_prefix_chars(first: str, second: str) -> int:
    return bisect_left(range(len(first)), True, key=lambda last: not second.startswith(first[: last + 1]))


def _find_marker_start(text: str, offset: int) -> int:
    """Return the start of the marker that contains `offset`, else `offset`. Two markers may share a prefix."""
    match = _PARTIAL_MARKER.search(text, max(0, offset - 64), offset)
    return match.start() if match else offset
