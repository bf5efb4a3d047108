"""The interface that every tokenizer implements."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from lmppl.data.documents import Message, TextSegment
from lmppl.errors import InputError
from lmppl.tokenization.token_bytes import TokenBytes
from lmppl.utils.columns import Bools, Floats, Ints

# Selects the BOS token: lmppl's default, the prefix that the tokenizer adds, its BOS, or its BOS else its EOS.
BosRule = Literal["default", "added", "bos", "bos-or-eos"]


@dataclass
class EncodedBatch:
    """The concatenated tokens of several segments."""

    ids: Ints
    ends: Ints  # character offset of each token's end in its segment's text
    counts: Ints  # token count of each segment
    word_starts: Bools | None = None  # whether a token begins a word, for masked models
    weights: Floats | None = None  # occurrences that a token stands for, in a bag of words
    # Per segment, the fraction of its bytes that decoding does not restore; NaN if the source text is unknown.
    undecoded_fractions: Floats | None = None
    target_mask: Bools | None = None  # for pretokenized data: which ids to score

    def drop_left_context(self, segments: Sequence[TextSegment]) -> Bools:
        """Remove the tokens of each segment's `left_context` in place, and return the mask of the kept tokens."""
        context_lengths = np.repeat([len(segment.left_context) for segment in segments], self.counts)
        keep_mask = (self.ends > context_lengths) | (context_lengths == 0)
        segment_indices = np.repeat(np.arange(len(segments)), self.counts)
        self.counts = self.counts - np.bincount(segment_indices[~keep_mask], minlength=len(segments))
        self.ids, self.ends = self.ids[keep_mask], (self.ends - context_lengths)[keep_mask]
        self.word_starts = None if self.word_starts is None else self.word_starts[keep_mask]
        return keep_mask


def is_sentencepiece(name: object) -> bool:
    return (
        isinstance(name, str | os.PathLike)
        and os.fspath(name).endswith((".model", ".spm"))
        and not os.path.isdir(name)
    )


class Tokenizer(ABC):
    """Encodes segments as ids, without adding BOS or truncating."""

    name: str
    vocab_size: int  # number of tokens that a model can predict
    start: int | None = None
    eos_id: int | None = None
    unk_id: int | None = None
    is_lossless: bool = True  # False if encoding always loses information, as with lowercasing
    has_fixed_vocabulary: bool = True  # False if the vocabulary comes from the fitted or loaded model
    adds_eos_per_line: bool = False  # whether each line gets EOS even without `--eos`
    can_split_anywhere: bool = False  # whether no token spans two characters
    # The prefix and suffix ids that the model adds to each window.
    affix_ids: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())

    @abstractmethod
    def encode(self, segments: Sequence[TextSegment], special_tokens: bool = False) -> EncodedBatch:
        """Tokenize each segment. With `special_tokens`, parse special tokens that occur in the text."""

    @abstractmethod
    def id_to_token(self, token: int) -> str:
        """Return the vocabulary entry with the id `token`."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A short hash of the vocabulary and tokenization rules. Models that share it score the same tokens."""

    def identity(self) -> dict[str, str | None]:
        """Return the signature fields that determine how text is tokenized."""
        return {"tokenizer": self.fingerprint}

    def load_vocabulary(self) -> None:  # noqa: B027 (most have nothing to load)
        """Build or load a lazy vocabulary. Called before the first document is read."""

    @property
    def can_share_prefixes(self) -> bool:
        """Whether the tokens of a context's prefix can be reused for other segments with that prefix."""
        return False

    def is_known_boundary(self, text: str, offset: int) -> bool:
        """Return True if splitting `text` at `offset` is known to change no token, without tokenizing it."""
        return False

    def token_to_id(self, token_text: str) -> int | None:
        """Return the id of `token_text`, or None if it is not in the vocabulary."""
        return next(
            (token for token in range(self.vocab_size) if self.id_to_token(token) == token_text), None
        )

    def select_bos_id(self, rule: BosRule) -> int | None:
        return self.start

    @property
    def bos_candidates(self) -> set[int | None]:
        """The ids that count as BOS at the start of pretokenized data."""
        return {self.start}

    @property
    def end_of_text_ids(self) -> frozenset[int]:
        """The ids that end a document in pretokenized data."""
        return frozenset(() if self.eos_id is None else [self.eos_id])

    @cached_property
    def token_bytes(self) -> TokenBytes:
        raise InputError(
            "Token ids need the tokenizer that made them. Name it with --tokenizer, or add its model."
        )

    @cached_property
    def begins_word(self) -> Bools:
        """Whether each vocabulary entry starts with a space, and so ends the previous word."""
        return self.token_bytes.starts_with_space

    def render_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Any] | None,
        add_generation_prompt: bool,
        /,
        **template_variables: Any,
    ) -> str:
        """Apply the chat template. With `add_generation_prompt`, append the header of the next assistant turn."""
        raise InputError(
            f"The data contains conversations, but there is no chat template for the tokens of {self.name}. "
            "Name a chat model with -m, a template with --chat-template, or a text field with --column."
        )
