"""Document transforms that protocols apply before tokenization."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import Any

from lmppl.config.settings import SettingError
from lmppl.data.documents import Document, TokenIds
from lmppl.data.fields import SAMPLE_RECORDS
from lmppl.data.writing_systems import is_within_word
from lmppl.errors import InputError
from lmppl.utils.columns import Bools, Ints
from lmppl.utils.text_decoding import split_lines


def join_documents(
    documents: Iterator[Document], separator: str, field: str | None, keeps_members: bool
) -> Iterator[Document]:
    """Join all documents, or each run with an equal `field`. If `keeps_members`, set `Document.members`."""
    for _, run in groupby(documents, lambda document: field and document.get_field(field)):
        yield _join_run(run, separator, keeps_members)


def _join_run(run: Iterator[Document], separator: str, keeps_members: bool) -> Document:
    first = next(run)
    joined = Document("", first.fields, first.file, first.location, first.number)
    members = _iter_members(joined, chain([first], run))
    if isinstance(first.text, TokenIds):
        joined.text = TokenIds(_iter_joined_ids(members, separator), has_context=first.is_prompted)
    else:
        joined.members = [] if keeps_members else None
        joined.text = _iter_joined_text(joined, members, separator)
    return joined


def _iter_members(joined: Document, documents: Iterator[Document]) -> Iterator[Document]:
    """Yield `documents`, reducing `joined.fields` to the fields that are equal in all of them."""
    for document in documents:
        if document.context is not None or document.messages is not None:
            raise InputError(
                "A conversation or a text with a context can't be joined. Drop --join or the --protocol that joins."
            )
        if joined.fields:
            joined.fields = {
                name: v for name, v in joined.fields.items() if _is_equal(v, document.get_field(name))
            }
        joined.file = joined.file if joined.file == document.file else None
        yield document


def _is_equal(value: Any, other: Any) -> bool:
    return (value == other) is True  # arrays compare elementwise


def _iter_joined_text(joined: Document, members: Iterator[Document], separator: str) -> Iterator[str]:
    """Yield the text blocks. A separator belongs to the following member, like a word's leading space."""
    offset = 0
    for index, document in enumerate(members):
        if joined.members is not None:
            joined.members.append((offset, document))
        for block in chain([separator] if index else [], document.iter_blocks()):
            offset += len(block)
            yield block


def _iter_joined_ids(members: Iterator[Document], separator: str) -> Iterator[tuple[Ints, Bools | None]]:
    for index, document in enumerate(members):
        if index and separator:
            raise InputError("Token ids can't be joined with a text separator. Join them with --join ''.")
        if isinstance(document.text, TokenIds):
            yield from document.text.blocks
        elif document.text:
            raise InputError("The data mixes token ids and text. Score them as two corpora.")


def drop_final_newline(documents: Iterator[Document]) -> Iterator[Document]:
    def iter_blocks(document: Document) -> Iterator[str]:
        previous_block = ""
        for block in filter(None, document.iter_blocks()):
            yield previous_block
            previous_block = block
        yield previous_block.removesuffix("\n")

    return (d if isinstance(d.text, TokenIds) else replace(d, text=iter_blocks(d)) for d in documents)


def validate_separator(documents: Iterator[Document]) -> Iterator[Document]:
    """Raise if, in most of the first records, the context's last word merges with the text's first."""
    head = list(islice(documents, SAMPLE_RECORDS))
    boundaries = [(d.context, d.text) for d in head if d.context and isinstance(d.text, str) and d.text]
    merged = [(context, text) for context, text in boundaries if is_within_word(context[-1], text[0])]
    if 2 * len(merged) > len(boundaries):
        context, text = merged[0]
        raise SettingError(
            "separator",
            f"Context and text would run together, as in {context[-20:] + text[:12]!r}. "
            "Add --separator ' ', or --separator '' if that is meant.",
        )
    yield from chain(head, documents)


def split_last_words(documents: Iterator[Document]) -> Iterator[Document]:
    """Score the last space and word of each text, given the rest."""
    for document in documents:
        context, space, word = "".join(document.iter_blocks()).rpartition(" ")
        yield replace(document, context=(document.context or "") + context, text=space + word)


_TITLE = re.compile(r"\s*= (?!=).*(?<!=) =\s*")
_DETOKENIZER = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"s '", "s'"),
        *((rf" @{re.escape(mark)}@ ", mark) for mark in "-,."),
        *((rf" {re.escape(mark)} ", f"{mark} ") for mark in ":;.!?,"),
        *(
            (rf"\{left}\s*([^\{right}]*?)\s*\{right}", rf"{left}\1{right}")
            for left, right in ("()", "[]", "{}", '""', "''")
        ),
        *((" ".join(run), run) for run in ("====", "===", "==")),
        (" ° ", "°"),
        (" \n", "\n"),
        ("\n ", "\n"),
        (" N ", " 1 "),
        (" 's", "'s"),
    ]
]


def group_wikitext_articles(documents: Iterator[Document]) -> Iterator[Document]:
    """Regroup WikiText by article and detokenize it. Byte and word counts are those of the original."""

    def iter_blocks() -> Iterator[str]:
        ends_with_newline = True
        for document in documents:
            if not ends_with_newline:
                yield "\n"
            for block in document.iter_blocks():
                yield (block := block or " \n")  # the Hub dataset stores blank lines as empty rows
                ends_with_newline = block.endswith("\n")

    def create_article(original: str) -> Iterator[Document]:
        text = original
        for pattern, replacement in _DETOKENIZER:
            text = pattern.sub(replacement, text)
        if original.strip():
            yield Document(text, original_size=(len(original.encode()), len(re.split(r"\s+", original))))

    lines: list[str] = []
    for line in split_lines(iter_blocks(), "the corpus"):
        if _TITLE.fullmatch(line):
            yield from create_article("".join(lines).removesuffix("\n"))
            lines = []
        lines.append(line)
    yield from create_article("".join(lines))
