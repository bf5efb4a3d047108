"""The tokenizer of a checkpoint that has a SentencePiece model and no tokenizer.json."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from sentencepiece import sentencepiece_model_pb2

from lmppl.data.documents import Document, TextSegment
from lmppl.tokenization.base import EncodedBatch
from lmppl.tokenization.checkpoint import CheckpointTokenizer, SpecialTokens
from lmppl.tokenization.sentencepiece import SentencePieceTokenizer
from lmppl.tokenization.token_bytes import TokenBytes, decode_sentencepiece_token
from lmppl.utils.columns import compute_offsets
from lmppl.utils.hashing import hash_values


class SentencePieceCheckpointTokenizer(CheckpointTokenizer):
    """Encodes with sentencepiece, and maps the pieces to the checkpoint's ids, which fairseq models shift."""

    def __init__(
        self,
        name: str,
        proto: bytes,
        is_legacy: bool,
        converted: Any,
        special_ids: SpecialTokens,
        apply_chat_template: Callable[..., str] | None,
    ) -> None:
        """`converted` is transformers' conversion of `proto`, which has the ids and the added tokens.

        Unless `is_legacy`, the text after an added token gets no dummy prefix.
        """
        super().__init__(name, special_ids, apply_chat_template)
        self._pieces = pieces = SentencePieceTokenizer(name, proto)
        self._ids: dict[str, int] = converted.get_vocab()
        self._tokens = {token_id: token for token, token_id in self._ids.items()}
        self.vocab_size, self.is_lossless = len(converted), pieces.is_lossless
        self._piece_to_id = np.array(
            [
                self._ids.get(pieces.id_to_token(piece), special_ids.unk_id or 0)
                for piece in range(pieces.vocab_size)
            ],
            np.int32,
        )
        self._added_tokens = {token.content: token for token in converted.added_tokens_decoder.values()}
        self._is_legacy = is_legacy
        self._later_pieces = (
            pieces if self._is_legacy else SentencePieceTokenizer(name, _disable_dummy_prefix(proto))
        )
        self._added_token_patterns = {flag: self._compile_added_tokens(flag) for flag in (False, True)}

    def _compile_added_tokens(self, special_tokens: bool) -> re.Pattern[str]:
        """Match the longest added token that the SentencePiece model does not produce itself."""
        alternatives = [
            r"\s*" * token.lstrip + re.escape(content) + r"\s*" * token.rstrip
            for content, token in sorted(self._added_tokens.items(), key=lambda item: -len(item[0]))
            if (special_tokens or not token.special) and not self._pieces.can_produce(content)
        ]
        return re.compile("|".join(alternatives) or "(?!)")

    def _split_text(self, text: str, special_tokens: bool) -> Iterator[tuple[int, int, int | None]]:
        """Yield the start and end of each span, and its id if it is an added token."""
        start = 0
        for match in self._added_token_patterns[special_tokens].finditer(text):
            yield start, match.start(), None
            yield *match.span(), self._ids[match[0] if match[0] in self._added_tokens else match[0].strip()]
            start = match.end()
        yield start, len(text), None

    def encode(self, segments: Sequence[TextSegment], special_tokens: bool = False) -> EncodedBatch:
        texts = [segment.left_context + segment.text for segment in segments]
        if any(map(self._added_token_patterns[special_tokens].search, texts)):
            parts = [self._encode_spans(text, special_tokens) for text in texts]
            ids, ends, fractions = (np.concatenate(column) for column in zip(*parts, strict=True))
            counts = np.array([len(part[0]) for part in parts])
            encoded = EncodedBatch(ids, ends, counts, undecoded_fractions=fractions)
        else:
            encoded = self._encode_plain(self._pieces, texts)
        if self.returns_word_starts:
            encoded.word_starts = self.begins_word[encoded.ids]
            encoded.word_starts[compute_offsets(encoded.counts)[encoded.counts > 0]] = True
        encoded.drop_left_context(segments)
        return encoded

    def _encode_plain(self, pieces: SentencePieceTokenizer, texts: list[str]) -> EncodedBatch:
        document = Document("")
        encoded = pieces.encode([TextSegment(document, text) for text in texts])
        encoded.ids = self._piece_to_id[encoded.ids]
        return encoded

    def _encode_spans(self, text: str, special_tokens: bool) -> tuple[np.ndarray, ...]:
        """Return the ids and end offsets of `text`, and its undecoded fraction as an array of one element."""
        ids, ends, undecoded_length = [], [], 0.0
        for start, end, added_id in self._split_text(text, special_tokens):
            if added_id is not None:
                ids.append(added_id)
                ends.append(end)
            elif start < end:
                span = self._encode_plain(self._later_pieces if start else self._pieces, [text[start:end]])
                assert span.undecoded_fractions is not None
                ids += span.ids.tolist()
                ends += (span.ends + start).tolist()
                undecoded_length += span.undecoded_fractions[0] * (end - start)
        return (
            np.array(ids, np.int32),
            np.array(ends, np.int64),
            np.array([undecoded_length / max(1, len(text))]),
        )

    def id_to_token(self, token: int) -> str:
        return self._tokens.get(int(token), "")

    def token_to_id(self, token_text: str) -> int | None:
        return self._ids.get(token_text)

    @cached_property
    def token_bytes(self) -> TokenBytes:
        specials = {content for content, token in self._added_tokens.items() if token.special}
        tokens = map(self.id_to_token, range(self.vocab_size))
        entries = [b"" if token in specials else decode_sentencepiece_token(token) for token in tokens]
        is_exact, adds_space = self._pieces.describe_normalization()
        return TokenBytes(entries, is_exact, adds_space)

    @cached_property
    def fingerprint(self) -> str:
        added = [(self._ids[content], repr(token)) for content, token in sorted(self._added_tokens.items())]
        return hash_values([self._pieces.fingerprint, self._piece_to_id, added, str(self._is_legacy)])


def _disable_dummy_prefix(proto: bytes) -> bytes:
    model = sentencepiece_model_pb2.ModelProto.FromString(proto)  # type: ignore[attr-defined]
    model.normalizer_spec.add_dummy_prefix = False
    return model.SerializeToString()
