"""`--split-at-eos`: split token ids into documents, at each end-of-text token."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain, groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from lmppl.config.settings import SettingError
from lmppl.data.documents import Document, TokenIds
from lmppl.data.formats.token_ids import BLOCK_IDS
from lmppl.utils.columns import Bools, Ints


class _Part(NamedTuple):
    """The ids of one document that are in one block."""

    document_index: int
    offset: int  # in the unsplit ids
    ids: Ints
    target_mask: Bools | None
    is_last: bool


def split_at_eos(
    documents: Iterator[Document], eos_ids: Collection[int], bos_id: int | None, allows_text: bool
) -> Iterator[Document]:
    """Yield a document for each run of ids that ends in one of `eos_ids`, and for the remainder of each record."""
    for document in documents:
        if isinstance(document.text, TokenIds):
            if not eos_ids:
                raise SettingError("split_at_eos", "The tokenizer has no EOS token. Drop --split-at-eos.")
            for token_ids in _split_token_ids(document.text, list(eos_ids), bos_id):
                yield replace(document, text=token_ids)
        elif allows_text or not (document.text or document.messages):
            yield document
        else:
            raise SettingError(
                "split_at_eos",
                f"--split-at-eos applies to token ids, but {document.file or 'the data'} is text. Drop it.",
            )


def _split_token_ids(source: TokenIds, eos_ids: list[int], bos_id: int | None) -> Iterator[TokenIds]:
    """Split `source`. A document that crosses a block boundary is streamed, so memory stays constant."""
    is_empty = True
    for _, parts in groupby(_iter_parts(source, eos_ids, bos_id), attrgetter("document_index")):
        first, is_empty = next(parts), False
        if not first.is_last:
            blocks = ((part.ids, part.target_mask) for part in chain([first], parts))
            yield TokenIds(blocks, has_context=source.has_context, offset=first.offset)
        elif len(first.ids) == 1 and first.ids[0] == bos_id:
            # An empty document needs an explicit BOS, or else its EOS would be read as one and not scored.
            target_mask = None if first.target_mask is None else first.target_mask.repeat(2)
            yield TokenIds.from_arrays(first.ids.repeat(2), target_mask, offset=first.offset)
        else:
            yield TokenIds.from_arrays(first.ids, first.target_mask, offset=first.offset)
    if is_empty:
        yield TokenIds([])


def _iter_parts(source: TokenIds, eos_ids: list[int], bos_id: int | None) -> Iterator[_Part]:
    document_index, offset = 0, source.offset
    for ids, target_mask in source.iter_blocks(BLOCK_IDS):
        is_eos = np.isin(ids, eos_ids)
        if offset == source.offset and ids[0] == bos_id:  # a leading BOS starts the first document
            is_eos[0] = False
        for start, end in pairwise([0, *(np.flatnonzero(is_eos[:-1]) + 1).tolist(), len(ids)]):
            is_last = end < len(ids) or bool(is_eos[-1])
            mask = None if target_mask is None else target_mask[start:end]
            yield _Part(document_index, offset + start, ids[start:end], mask, is_last)
            document_index += is_last
        offset += len(ids)
