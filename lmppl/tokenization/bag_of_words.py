"""Tokenizers that represent each document as a bag of words."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lmppl.data.documents import BagOfWords, Document, TokenIds
from lmppl.data.formats.bag_of_words import LDAC_LINE
from lmppl.errors import InputError
from lmppl.tokenization.base import Tokenizer


class BagOfWordsTokenizer(Tokenizer):
    """A tokenizer that converts each unsegmented document to a `BagOfWords`."""

    is_lossless = has_fixed_vocabulary = False

    @abstractmethod
    def split_words(self, text: str) -> Sequence[str]:
        """Split `text` into words."""

    def to_bag_of_words(self, document: Document) -> Document:
        if document.messages is not None or document.context is not None:
            raise InputError("A topic model reads no conversation or context. Give it plain text alone.")
        if isinstance(document.text, BagOfWords):
            return document
        if isinstance(document.text, TokenIds) and document.text.is_matrix_row:
            counts = np.concatenate([block for block, _ in document.text.blocks])
            ids = np.flatnonzero(counts)
            location = f"Row {document.number - 1} of the counts"
            return replace(document, text=BagOfWords(ids, counts[ids], location, len(counts)))
        text = "".join(document.iter_blocks())
        if LDAC_LINE.fullmatch(text) and text.count(":") == float(text.split(None, 1)[0]) > 1:
            raise InputError(f"{document.file or 'The text'} looks like LDA-C counts. Add --format ldac.")
        return replace(document, text=BagOfWords(self.split_words(text), None, document.file or "A document"))
