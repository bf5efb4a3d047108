"""Tokenizers backed by the sentencepiece library."""

import base64
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, Self

import numpy as np
from sentencepiece import SentencePieceProcessor

from lmppl.data.documents import TextSegment
from lmppl.errors import InputError
from lmppl.tokenization.base import EncodedBatch, Tokenizer
from lmppl.tokenization.basic import BOS_ID, WordTokenizer
from lmppl.tokenization.segmentation import batch_segments
from lmppl.tokenization.token_bytes import (
    ROUND_TRIP_TEXT,
    TokenBytes,
    compute_undecoded_fraction,
    decode_sentencepiece_token,
)
from lmppl.utils import host
from lmppl.utils.columns import Ints
from lmppl.utils.file_io import expand_path, open_bytes
from lmppl.utils.hashing import compute_short_hash

SLICE_BYTES = 1 << 17  # text per call, because the library creates several Python objects per token


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, name: str, proto: bytes) -> None:
        self.name, self._proto = name, proto
        try:
            self._model = model = SentencePieceProcessor(model_proto=proto)
            self.vocab_size, self.unk_id = len(model), model.unk_id()
            self.is_lossless = "Aé" in model.normalize("Aé")
        except (RuntimeError, OSError, ValueError):
            raise InputError(
                f"{name} is not a SentencePiece model. Name the .model file that spm_train wrote."
            ) from None
        self.start = BOS_ID if model.bos_id() < 0 else model.bos_id()
        self.eos_id = None if model.eos_id() < 0 else model.eos_id()

    @classmethod
    def load(cls, name: str) -> Self:
        with open_bytes(expand_path(name)) as file:
            return cls(name, file.read())

    def encode(self, segments: Sequence[TextSegment], special_tokens: bool = False) -> EncodedBatch:
        return self.encode_with_unknowns(segments)[0]

    def encode_with_unknowns(self, segments: Sequence[TextSegment]) -> tuple[EncodedBatch, np.ndarray]:
        """Encode `segments`, and also return the text of each UNK token."""
        parts = (self._encode_batch(batch) for batch, _ in batch_segments(segments, repeat(SLICE_BYTES)))
        ids, ends, counts, undecoded_fractions, unknown_pieces = map(np.concatenate, zip(*parts, strict=True))
        encoded = EncodedBatch(ids, ends, counts, undecoded_fractions=undecoded_fractions)
        return encoded, unknown_pieces[encoded.drop_left_context(segments)[ids == self.unk_id]]

    def _encode_batch(self, segments: Sequence[TextSegment]) -> tuple[np.ndarray, ...]:
        texts = [segment.left_context + segment.text for segment in segments]
        encodings = self._model.encode(texts, return_type="offset_mapping", num_threads=host.THREAD_COUNT)
        ids, pieces, spans = (
            list(chain.from_iterable(encoding[key] for encoding in encodings))
            for key in ("ids", "pieces", "offsets")
        )
        decoded = self._model.decode(
            [encoding["pieces"] for encoding in encodings], num_threads=host.THREAD_COUNT
        )
        id_array = np.array(ids, np.int32)
        return (
            id_array,
            np.fromiter(map(itemgetter(1), spans), np.int64, len(spans)),
            np.array([len(encoding["ids"]) for encoding in encodings]),
            np.fromiter(map(compute_undecoded_fraction, texts, decoded), float, len(texts)),
            np.array([pieces[index] for index in np.flatnonzero(id_array == self.unk_id)], object),
        )

    def id_to_token(self, token: int) -> str:
        return "<s>" if token == BOS_ID else self._model.id_to_piece(int(token))

    def can_produce(self, piece: str) -> bool:
        """Return True if `piece` is in the vocabulary, and is not a control, unknown or unused piece."""
        model, piece_id = self._model, self._model.piece_to_id(piece)
        return not (model.is_control(piece_id) or model.is_unknown(piece_id) or model.is_unused(piece_id))

    def describe_normalization(self) -> tuple[bool, bool]:
        """Return whether the pieces restore a text apart from a dummy prefix, and whether there is such a prefix."""
        is_exact = self._model.decode(self._model.encode(ROUND_TRIP_TEXT)) == ROUND_TRIP_TEXT
        return is_exact, self._model.normalize("a").startswith("▁")

    @cached_property
    def token_bytes(self) -> TokenBytes:
        pieces = (
            "" if self._model.is_control(token) else self.id_to_token(token)
            for token in range(self.vocab_size)
        )
        return TokenBytes(list(map(decode_sentencepiece_token, pieces)), is_exact=False, adds_space=True)

    @cached_property
    def fingerprint(self) -> str:
        return compute_short_hash(self._proto)

    def to_state(self) -> dict[str, Any]:
        return {"name": self.name, "proto": base64.b64encode(self._proto).decode()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(state["name"], base64.b64decode(state["proto"]))


class SentencePieceWordTokenizer(WordTokenizer):
    """Maps SentencePiece pieces to the words of an n-gram model. As in CCNet, a document is one sentence."""

    adds_eos_per_line = False

    def __init__(self, load_entries: Callable[[], Sequence[str]], pieces: SentencePieceTokenizer) -> None:
        super().__init__(load_entries)
        self.pieces, self.is_lossless = pieces, pieces.is_lossless

    def encode(self, segments: Sequence[TextSegment], special_tokens: bool = False) -> EncodedBatch:
        encoded, unknown_pieces = self.pieces.encode_with_unknowns(segments)
        unknown_indices = np.flatnonzero(encoded.ids == self.pieces.unk_id)
        encoded.ids = self._piece_to_word_id[encoded.ids]
        encoded.ids[unknown_indices] = self.find_word_ids(unknown_pieces)
        return encoded

    @cached_property
    def _piece_to_word_id(self) -> Ints:
        return self.find_word_ids([self.pieces.id_to_token(token) for token in range(self.pieces.vocab_size)])

    def identity(self) -> dict[str, str | None]:
        return {"tokenizer": compute_short_hash(f"{self.fingerprint} {self.pieces.fingerprint}")}
