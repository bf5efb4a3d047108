"""Hugging Face tokenizers, through the `tokenizers` library alone, so that baselines need no torch."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import chain, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from lmppl.data.documents import TextSegment
from lmppl.errors import InputError, summarize_error
from lmppl.tokenization.base import EncodedBatch
from lmppl.tokenization.checkpoint import (
    CheckpointTokenizer,
    SpecialTokens,
    derive_special_tokens,
    find_affixes,
)
from lmppl.tokenization.token_bytes import (
    ROUND_TRIP_TEXT,
    TokenBytes,
    compute_undecoded_fraction,
    compute_unnormalized_fraction,
    decode_byte_level_token,
    decode_sentencepiece_token,
    to_char_offsets,
)
from lmppl.tokenization.word_cache import WORD_BOUNDARY, WordCache
from lmppl.utils.columns import Floats, Ints, compute_offsets
from lmppl.utils.hashing import compute_short_hash
from lmppl.utils.hub import TOKENIZER_DEFINITION_FILES, Repository

MIN_PARALLEL_CHARS = 1 << 10  # smaller inputs, such as a boundary check, must not queue behind the next chunk
CHECKED_CHARS = 1 << 10  # of each batch, on which the word cache is compared with the tokenizer
MIN_FAST_PATH_CHARS = 1 << 15  # smaller inputs do not amortize building the vocabulary table


class HuggingFaceTokenizer(CheckpointTokenizer):
    """Wraps a `tokenizers.Tokenizer`. It takes ownership of `backend`, and disables its truncation and padding."""

    def __init__(
        self,
        name: str,
        backend: tokenizers.Tokenizer,
        special_ids: SpecialTokens,
        apply_chat_template: Callable[..., str] | None = None,
    ) -> None:
        super().__init__(name, special_ids, apply_chat_template)
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None  # it would trim whitespace from the offsets
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        backend.encode_special_tokens = True  # encode special tokens as ordinary text
        self._backend = backend
        self._word_caches = {False: WordCache(), True: WordCache()}  # by `special_tokens`
        self.vocab_size = backend.get_vocab_size()
        preserves_letters = backend.normalizer is None or "Aé" in backend.normalizer.normalize_str("Aé")
        # WordPiece has the same tokens with and without a space before punctuation.
        self.is_lossless = preserves_letters and not isinstance(backend.model, tokenizers.models.WordPiece)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._backend.encode_special_tokens = True  # which the library does not pickle

    @cached_property
    def _special_token_backend(self) -> tokenizers.Tokenizer:
        """A copy of the backend that parses special tokens in the text."""
        return tokenizers.Tokenizer.from_str(self._backend.to_str())

    def encode(self, segments: Sequence[TextSegment], special_tokens: bool = False) -> EncodedBatch:
        texts = [segment.left_context + segment.text for segment in segments]
        backend = self._special_token_backend if special_tokens else self._backend
        cache = self._word_caches[special_tokens]
        use_fast_path = (
            not self.returns_word_starts
            and sum(map(len, texts)) >= MIN_FAST_PATH_CHARS
            and self._preserves_bytes
        )
        encoded = (
            use_fast_path and self._encode_with_byte_lengths(backend, texts, cache)
        ) or self._encode_with_offsets(backend, texts)
        encoded.undecoded_fractions = self._compute_undecoded_fractions(texts, encoded)
        encoded.drop_left_context(segments)
        return encoded

    def _compute_undecoded_fractions(self, texts: list[str], encoded: EncodedBatch) -> Floats | None:
        if not self.is_lossless or (self._is_byte_level and self._backend.normalizer is None):
            return None
        if self._preserves_bytes:
            return np.fromiter(map(compute_unnormalized_fraction, texts), float, len(texts))
        ids, bounds = encoded.ids.tolist(), np.append(0, np.cumsum(encoded.counts)).tolist()
        decoded = self._backend.decode_batch(
            [ids[a:b] for a, b in pairwise(bounds)], skip_special_tokens=False
        )
        return np.fromiter(map(compute_undecoded_fraction, texts, decoded), float, len(texts))

    def _encode_with_offsets(self, backend: tokenizers.Tokenizer, texts: list[str]) -> EncodedBatch:
        if sum(map(len, texts)) < MIN_PARALLEL_CHARS:
            encodings = [backend.encode(text, add_special_tokens=False) for text in texts]
        else:
            encodings = backend.encode_batch(texts, add_special_tokens=False)
        ids, counts = _concatenate_ids(encodings)
        spans = chain.from_iterable(encoding.offsets for encoding in encodings)
        encoded = EncodedBatch(ids, np.fromiter(map(itemgetter(1), spans), np.int64, len(ids)), counts)
        if self.returns_word_starts:
            words = np.fromiter(chain.from_iterable(e.word_ids for e in encodings), np.int64, len(ids))
            encoded.word_starts = np.diff(words, prepend=-1) != 0
            encoded.word_starts[compute_offsets(counts)[counts > 0]] = True
        return encoded

    def _encode_with_byte_lengths(
        self, backend: tokenizers.Tokenizer, texts: list[str], cache: WordCache
    ) -> EncodedBatch | None:
        """Encode without a Python object per offset. Return None unless the tokens decode to `texts` exactly."""
        if backend.normalizer and not all(map(partial(unicodedata.is_normalized, "NFC"), texts)):
            return None
        data = list(map(str.encode, texts))

        def encode_uncached(batch: list[str]) -> tuple[Ints, Ints]:
            return _concatenate_ids(backend.encode_batch_fast(batch, add_special_tokens=False))

        result = (
            cache.encode_texts(data, encode_uncached, self._token_byte_lengths)
            if self._splits_at_spaces
            else None
        )
        if result:  # validate the cache's ids on the beginning of the first text
            boundary = WORD_BOUNDARY.search(texts[0], CHECKED_CHARS)
            expected, _ = encode_uncached([texts[0][: boundary.start()] if boundary else texts[0]])
        if not result or not np.array_equal(result[0][: len(expected)], expected):
            result = encode_uncached(texts)
        ends = _compute_char_ends(texts, data, self._token_byte_lengths[result[0]], result[1])
        return None if ends is None else EncodedBatch(result[0], ends, result[1])

    @property
    def can_share_prefixes(self) -> bool:
        return not self.returns_word_starts  # word starts depend on the previous segment's text

    def is_known_boundary(self, text: str, offset: int) -> bool:
        return bool(self._preserves_bytes and WORD_BOUNDARY.match(text, offset) and self._splits_at_spaces)

    @cached_property
    def _splits_at_spaces(self) -> bool:
        """Whether no token has a space after a visible character, and no added token absorbs adjacent spaces."""
        added_tokens = self._backend.get_added_tokens_decoder().values()
        if any(
            token.lstrip or token.rstrip or token.single_word or re.search(r"\S ", token.content)
            for token in added_tokens
        ):
            return False
        # A byte-level vocabulary encodes a space as Ġ.
        return not re.search("[!-~]Ġ", "\n".join(self._backend.get_vocab()))

    @cached_property
    def _last_pre_tokenizer(self) -> dict[str, Any]:
        steps = json.loads(self._backend.pre_tokenizer.__getstate__()) if self._backend.pre_tokenizer else {}
        return (steps.get("pretokenizers") or [steps])[-1]

    @property
    def _is_byte_level(self) -> bool:
        return self._last_pre_tokenizer.get("type") == "ByteLevel"

    @property
    def _preserves_bytes(self) -> bool:
        """Whether the vocabulary is byte-level, and the text reaches it unchanged or only NFC-normalized."""
        normalizer = self._backend.normalizer
        is_unchanged = normalizer is None or type(normalizer).__name__ == "NFC"
        return is_unchanged and self._is_byte_level and not self._last_pre_tokenizer["add_prefix_space"]

    @cached_property
    def token_bytes(self) -> TokenBytes:
        backend, model = self._backend, self._backend.model
        pieces = {token_id: piece for piece, token_id in backend.get_vocab().items()}
        if isinstance(model, tokenizers.models.WordPiece) and (prefix := model.continuing_subword_prefix):
            pieces = {
                token_id: piece.removeprefix(prefix) if piece.startswith(prefix) else f" {piece}"
                for token_id, piece in pieces.items()
            }
        decode_token = decode_byte_level_token if self._is_byte_level else decode_sentencepiece_token
        entries = [decode_token(pieces.get(token_id, "")) for token_id in range(max(pieces) + 1)]
        for token_id, token in backend.get_added_tokens_decoder().items():
            entries[token_id] = b"" if token.special else token.content.encode()
        decoded = b"".join(
            entries[token] for token in backend.encode(ROUND_TRIP_TEXT, add_special_tokens=False).ids
        )
        return TokenBytes(
            entries, decoded.removeprefix(b" ") == ROUND_TRIP_TEXT.encode(), decoded.startswith(b" ")
        )

    @cached_property
    def _token_byte_lengths(self) -> Ints:
        """The byte length of each token of a byte-level vocabulary."""
        backend = self._backend
        added_lengths = {
            token_id: len(token.content.encode())
            for token_id, token in backend.get_added_tokens_decoder().items()
        }
        lengths = {token_id: len(piece) for piece, token_id in backend.get_vocab().items()} | added_lengths
        table = np.zeros(max(lengths) + 1, np.int64)
        table[list(lengths)] = list(lengths.values())
        return table

    def id_to_token(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def token_to_id(self, token_text: str) -> int | None:
        return self._backend.token_to_id(token_text)

    @cached_property
    def fingerprint(self) -> str:
        return compute_short_hash(self._backend.to_str())

    def to_state(self) -> dict[str, Any]:
        """Return the JSON-serializable input of `from_state`."""
        return {
            "name": self.name,
            "definition": self._backend.to_str(),
            "specials": self.special_ids.to_state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        special_ids = SpecialTokens.from_state(state["specials"])
        return cls(state["name"], tokenizers.Tokenizer.from_str(state["definition"]), special_ids)

    @classmethod
    def load(cls, name: str) -> Self:
        """Load the tokenizer from a Hub id, a directory or a `tokenizer.json` file."""
        if Path(name).is_file():
            path, settings, config = Path(name), {}, {}
        else:
            repo = Repository.parse(name, "tokenizer").pin_revision("tokenizer.json")
            repo.check_available(*TOKENIZER_DEFINITION_FILES)
            path = repo.require_file("tokenizer.json")
            settings = repo.read_json("special_tokens_map.json") | repo.read_json("tokenizer_config.json")
            config = repo.read_json("config.json")
        try:
            definition = path.read_text("utf-8-sig")
            backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises plain Exception
            raise InputError(f"{path} is not a tokenizer.json file: {summarize_error(error)}") from None

        def get_declared_id(role: str, default: str | None = None) -> int | None:
            token = settings.get(f"{role}_token") or default
            token = token["content"] if isinstance(token, dict) else token
            return backend.token_to_id(token) if token else None

        def get_first_id(*ids: Any) -> int | None:
            return next((token for token in ids if isinstance(token, int)), None)

        backend.no_padding()
        backend.no_truncation()
        model = json.loads(definition)["model"]
        special_ids = derive_special_tokens(
            find_affixes(backend.encode("a").ids, backend.encode("a", add_special_tokens=False).ids),
            backend.get_added_tokens_decoder(),
            bos_id=get_declared_id("bos"),
            eos_id=get_declared_id("eos"),
            unk_id=get_first_id(get_declared_id("unk", model.get("unk_token")), model.get("unk_id")),
            config_bos_id=get_first_id(config.get("bos_token_id")),
            config_eos_id=get_first_id(config.get("eos_token_id")),
            use_end_of_text_as_eos=True,
        )
        return cls(name, backend, special_ids)


def _compute_char_ends(
    texts: Sequence[str], data: Sequence[bytes], num_bytes: Ints, counts: Ints
) -> Ints | None:
    """Convert token byte lengths to character end offsets. Return None unless they sum to each text's length."""
    ends = np.append(0, np.cumsum(num_bytes))
    if not np.array_equal(ends[np.cumsum(counts)], np.cumsum(list(map(len, data)))):
        return None
    char_counts = np.fromiter(map(len, texts), np.int64, len(texts))
    if ends[-1] > char_counts.sum():  # an offset inside a multibyte character rounds up to its end
        ends = to_char_offsets(b"".join(data), ends)
    return ends[1:] - np.repeat(compute_offsets(char_counts), counts)


def _concatenate_ids(encodings: list[tokenizers.Encoding]) -> tuple[Ints, Ints]:
    """Return the concatenated ids, and the token count of each encoding."""
    counts = np.fromiter(map(len, encodings), np.int64, len(encodings))
    return np.fromiter(chain.from_iterable(e.ids for e in encodings), np.int32, int(counts.sum())), counts
