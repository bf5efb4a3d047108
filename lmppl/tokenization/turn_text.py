"""Locate a message's own text in its rendered turn. The rest of the turn is markup, which has no bytes."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from lmppl.data.conversations import get_reasoning
from lmppl.data.documents import Message, Span

REASONING_TAG = re.compile("</?think>")


def find_text_spans(message: Message, text: str, start: int, end: int) -> list[Span]:
    """Return the spans in `text[start:end]` of the reasoning, the content and the tool calls of `message`."""
    content, reasoning = message["content"], get_reasoning(message)
    if not (reasoning or message.get("tool_calls")) and text[start:end] in (content, content.strip()):
        return [(start, end)]
    finder = _SpanFinder(text, start, end)
    finder.add_text(reasoning)
    if not finder.add_exact_match(content, content.strip()):
        for part in REASONING_TAG.split(content):  # the template reformats or omits the reasoning block
            finder.add_text(part.strip())
    for call in message.get("tool_calls", ()):
        for value in _iter_leaves([call["function"]["name"], call["function"]["arguments"]]):
            finder.add_exact_match(*_list_serializations(value))
    return sorted(finder.spans)


class _SpanFinder:
    """Assigns disjoint spans of a turn to strings, preferably in the order of the calls."""

    def __init__(self, text: str, start: int, end: int) -> None:
        self.spans: list[Span] = []
        self._turn, self._start = text[start:end], start
        self._offset = 0  # in the turn, of the end of the latest span

    def add_text(self, text: str) -> None:
        """Add the span of `text`, also if the template changed its whitespace or its case."""
        if not self.add_exact_match(text, text.strip()) and text.strip():
            pattern = r"\s*".join(map(re.escape, "".join(text.split())))
            if match := re.search(pattern, self._turn, re.IGNORECASE):
                self._add_span(*match.span())

    def add_exact_match(self, *candidates: str) -> bool:
        """Add the span of the first of `candidates` that occurs outside `spans`. Return False if none does."""
        for offset in (self._offset, 0):
            for candidate in filter(None, candidates):
                if (index := self._turn.find(candidate, offset)) >= 0:
                    self._add_span(index, index + len(candidate))
                    return True
        return False

    def _add_span(self, start: int, end: int) -> None:
        self.spans.append((self._start + start, self._start + end))
        self._turn, self._offset = self._turn[:start] + "\0" * (end - start) + self._turn[end:], end


def _iter_leaves(value: Any) -> Iterator[Any]:
    """Yield the keys and the scalar values of a JSON value, in order."""
    if isinstance(value, Mapping):
        yield from _iter_leaves(list(value.items()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_leaves(item)
    else:
        yield value


def _list_serializations(value: Any) -> list[str]:
    """Return `value` as a template may write it: unchanged, as JSON or as Python, without enclosing quotes."""
    if not isinstance(value, str):
        return [json.dumps(value, default=str), str(value)]
    return [value, json.dumps(value, ensure_ascii=False)[1:-1], json.dumps(value)[1:-1], repr(value)[1:-1]]
