"""Documents, their content types, and the segments that are passed to a tokenizer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lmppl.errors import BadRecordError, InputError
from lmppl.utils.columns import Bools, Ints

Span = tuple[int, int]
Message = Mapping[str, Any]
IdBlock = tuple[Ints, Bools | None]  # token ids, and the mask of those to score; None to score all


@dataclass(slots=True)
class BagOfWords:
    """Unordered word counts, which only a topic model can score."""

    terms: Sequence[str] | np.ndarray  # words, or an array of their ids
    counts: np.ndarray | None  # None if each term is one occurrence
    location: str  # for error messages
    column_count: int | None = None  # of the source matrix, if this is one of its rows

    def as_bytes(self) -> bytes:
        terms = self.terms
        term_bytes = (
            terms.astype(float).tobytes() if isinstance(terms, np.ndarray) else "\0".join(terms).encode()
        )
        return term_bytes if self.counts is None else term_bytes + self.counts.astype(float).tobytes()


@dataclass(slots=True)
class TokenIds:
    """Pretokenized text. `blocks` is a list if it is in memory, and else is read on demand."""

    blocks: Iterable[IdBlock]
    is_matrix_row: bool = False  # a topic model interprets such a row as counts
    has_context: bool = False  # True if some ids are not targets
    offset: int = 0  # of the first id in its record, for error messages
    document_ends: Sequence[int] = ()  # of a packed record, which the reader splits at these offsets

    @classmethod
    def from_arrays(
        cls, ids: Ints, target_mask: Bools | None, offset: int = 0, document_ends: Sequence[int] = ()
    ) -> Self:
        has_context = target_mask is not None and not target_mask[1:].all()
        return cls([(ids, target_mask)], False, has_context, offset, document_ends)

    def iter_blocks(self, max_length: int) -> Iterator[IdBlock]:
        """Yield non-empty blocks of at most `max_length` ids."""
        for ids, target_mask in self.blocks:
            for start in range(0, len(ids), max_length):
                rows = slice(start, start + max_length)
                yield ids[rows], None if target_mask is None else target_mask[rows]


@dataclass(slots=True)
class Document:
    """The unit of text that is scored independently. A file's text is an iterator of blocks."""

    text: str | Iterator[str] | BagOfWords | TokenIds
    fields: Mapping[str, Any] | None = None  # the record fields needed for rows or groups
    file: str | None = None
    location: str = "The text, item"  # with `number`, identifies it in error messages
    number: int = 1
    index: int = 0  # of its record, among those that were read from its file
    context: str | None = None  # read before the text, and not scored
    messages: Sequence[Message] | None = None  # a conversation, in place of text
    tools: Sequence[Any] | None = None  # the conversation's tool definitions
    # The byte and word counts to report, if a protocol rewrote the text.
    original_size: tuple[int, int] | None = None
    # For a joined document: the character offset and the document of each joined record.
    members: "list[tuple[int, Document]] | None" = None
    template_variables: Mapping[str, Any] | None = None  # for the conversation's chat template

    def iter_blocks(self) -> Iterator[str]:
        if isinstance(self.text, BagOfWords):
            raise InputError(
                f"{self.text.location} is a bag of words, which requires a topic model and no --join. "
                "Give each document as a string."
            )
        if isinstance(self.text, TokenIds):
            raise InputError(
                f"{self.location} {self.number} has token ids, but this model or protocol requires text. "
                "Give the text instead."
            )
        return iter([self.text]) if isinstance(self.text, str) else self.text

    @property
    def is_prompted(self) -> bool:
        """Return True if part of the input is unscored context."""
        if isinstance(self.text, TokenIds):
            return self.text.has_context
        return self.context is not None or self.messages is not None

    def get_field(self, name: str) -> Any:
        if self.fields is not None and name in self.fields:
            return self.fields[name]
        return self.file if name == "file" else None

    def create_error(self, cause: str) -> BadRecordError:
        return BadRecordError(self.location, self.number, cause)


class BadValueError(Exception):
    """A value that cannot be scored. The caller adds the record's location."""


@dataclass(slots=True)
class TextSegment:
    """A document, or a part of a long one, as input to a tokenizer."""

    document: Document
    text: str
    left_context: str = ""  # the preceding text, so that the segment is not tokenized as a document start
    is_last: bool = True
    spans: Sequence[Span] | None = None  # the source text to score; None for all characters
    markers: Sequence[Span] = ()  # also scored, but count as bytes and words only where `spans` overlap them
    ids: Ints | None = None  # for a pretokenized document; `text` is then the decoded ids
    ends: Ints | None = None  # the end offset of each id in `text`
    target_mask: Bools | None = None  # which of those ids to score
    shared_chars: int = 0  # length of the context prefix shared with the previous segment

    @property
    def is_first(self) -> bool:
        return not self.left_context


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)  # pandas writes null as NaN


def validate_text(value: Any) -> str:
    """Convert a field value to text. Null becomes "", and a number its digits: "1984" may be stored as one."""
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError as error:
                raise BadValueError(
                    f"character {error.start} is half of a surrogate pair or an invalid byte, not text. "
                    "Check --encoding, or fix the record."
                ) from None
        return value
    if is_null(value):
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise BadValueError(
        f"expected text, but found {type(value).__name__} {str(value)[:40]}. Name a text field with --column."
    )
