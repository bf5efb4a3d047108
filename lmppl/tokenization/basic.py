"""Words, characters and bytes as tokens."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import count, islice, repeat
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from lmppl.data.documents import TextSegment
from lmppl.tokenization.base import EncodedBatch, Tokenizer
from lmppl.tokenization.token_bytes import TokenBytes
from lmppl.utils.columns import Ints, compute_offsets
from lmppl.utils.hashing import compute_short_hash

if TYPE_CHECKING:
    from lmppl.tokenization.word_index import WordIndex

BOS_ID, UNK_ID, EOS_ID = -1, 0, 1  # BOS is never predicted, so its id is outside the vocabulary

# Returns the concatenated ids of the segments, and the token count of each.
BatchEncoder = Callable[[Sequence[TextSegment]], tuple[Ints, Ints]]


class VocabTokenizer(Tokenizer):
    """A tokenizer whose vocabulary is a list, loaded lazily by `load_entries`.

    The list excludes the two `reserved_tokens`, UNK and EOS.
    """

    start, unk_id, eos_id = BOS_ID, UNK_ID, EOS_ID
    has_fixed_vocabulary = False
    reserved_tokens: tuple[str, str]

    def __init__(self, load_entries: Callable[[], Sequence[str]]) -> None:
        self._load_entries = load_entries

    @abstractmethod
    def create_training_encoder(self, entries: list[str]) -> BatchEncoder:
        """Return an encoder that assigns each new token the next id, and appends it to the empty list `entries`."""

    @cached_property
    def entries(self) -> Sequence[str]:
        return self._load_entries()

    @cached_property
    def vocab_size(self) -> int:  # type: ignore[override]
        return len(self.reserved_tokens) + len(self.entries)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return dict(zip([*self.reserved_tokens, *self.entries], count()))

    def load_vocabulary(self) -> None:
        _ = self._ids

    def id_to_token(self, token: int) -> str:
        reserved_count = len(self.reserved_tokens)
        return (
            self.entries[token - reserved_count]
            if token >= reserved_count
            else (*self.reserved_tokens, "<s>")[token]
        )

    def token_to_id(self, token_text: str) -> int | None:
        return BOS_ID if token_text == "<s>" else self._ids.get(token_text)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that ignores the order of `entries`, so models with the same set of words share it."""
        hashes = map(xxhash.xxh3_64_intdigest, map(str.encode, self.entries))
        return compute_short_hash(f"{self.name} {sum(hashes)}")


class WordTokenizer(VocabTokenizer):
    """Splits at whitespace. Each line is a sentence, and ends in `</s>`.

    A line may start with a literal `<s>` and end with `</s>`. Elsewhere they map to UNK, as `<unk>` does.
    """

    name, adds_eos_per_line = "word", True
    reserved_tokens = ("<unk>", "</s>")

    def create_training_encoder(self, entries: list[str]) -> BatchEncoder:
        from lmppl.tokenization.word_splitting import split_words

        index = _create_word_index([])

        def encode_batch(segments: Sequence[TextSegment]) -> tuple[Ints, Ints]:
            words, _, counts, _ = split_words(segments)
            ids, new_words = index.add_words(words)
            entries.extend(map(bytes.decode, new_words))
            return ids, counts

        return encode_batch

    def load_vocabulary(self) -> None:
        _ = self._index

    @cached_property
    def _index(self) -> "WordIndex":
        return _create_word_index(self.entries)

    def find_word_ids(self, words: Iterable[str]) -> Ints:
        """Return the id of each of `words`, or UNK for one that is not in `entries`."""
        from lmppl.tokenization.word_index import WordSpans

        ids = self._index.find_ids(WordSpans.from_words(list(map(str.encode, words))), UNK_ID)
        return np.where(ids == EOS_ID, UNK_ID, ids)

    def encode(self, segments: Sequence[TextSegment], special_tokens: bool = False) -> EncodedBatch:
        from lmppl.tokenization.word_splitting import split_words

        words, ends, counts, undecoded_fractions = split_words(segments)
        ids = self._index.find_ids(words, UNK_ID)
        return EncodedBatch(ids, ends, counts, undecoded_fractions=undecoded_fractions)


class CharacterTokenizer(VocabTokenizer):
    """One token per Unicode code point. The newline is an ordinary character that also serves as EOS."""

    name, can_split_anywhere = "char", True
    reserved_tokens = ("<unk>", "\n")

    def create_training_encoder(self, entries: list[str]) -> BatchEncoder:
        char_ids = defaultdict(count(len(self.reserved_tokens)).__next__, {"\n": EOS_ID})

        def encode_batch(segments: Sequence[TextSegment]) -> tuple[Ints, Ints]:
            text = "".join(segment.text for segment in segments)
            ids = np.fromiter(map(char_ids.__getitem__, text), np.int32, len(text))
            entries.extend(islice(char_ids, len(entries) + 1, None))
            return ids, _get_segment_lengths(segments)

        return encode_batch

    def encode(self, segments: Sequence[TextSegment], special_tokens: bool = False) -> EncodedBatch:
        text, counts = "".join(segment.text for segment in segments), _get_segment_lengths(segments)
        ids = np.fromiter(map(self._ids.get, text, repeat(UNK_ID)), np.int32, len(text))
        return EncodedBatch(
            ids, np.arange(1, len(ids) + 1) - np.repeat(compute_offsets(counts), counts), counts
        )


class ByteTokenizer(Tokenizer):
    """One token per UTF-8 byte, so there is no UNK. The newline serves as EOS."""

    name, vocab_size, start, eos_id = "byte", 256, BOS_ID, ord("\n")
    can_split_anywhere = True

    def encode(self, segments: Sequence[TextSegment], special_tokens: bool = False) -> EncodedBatch:
        texts = [segment.text.encode() for segment in segments]
        ids = np.frombuffer(b"".join(texts), np.uint8)
        counts = np.fromiter(map(len, texts), np.int64, len(texts))
        ends = np.cumsum(ids & 0xC0 != 0x80) - np.repeat(
            compute_offsets(_get_segment_lengths(segments)), counts
        )
        return EncodedBatch(ids.astype(np.int32), ends, counts)

    def id_to_token(self, token: int) -> str:
        return "<s>" if token == BOS_ID else chr(token) if token < 0x80 else f"<0x{token:02X}>"

    @property
    def fingerprint(self) -> str:
        return compute_short_hash(self.name)

    @cached_property
    def token_bytes(self) -> TokenBytes:
        return TokenBytes([bytes([byte]) for byte in range(self.vocab_size)], is_exact=True)


VOCAB_TOKENIZERS: dict[str, Callable[[Callable[[], Sequence[str]]], VocabTokenizer]] = {
    "word": WordTokenizer,
    "char": CharacterTokenizer,
}


def _get_segment_lengths(segments: Sequence[TextSegment]) -> Ints:
    return np.array([len(segment.text) for segment in segments], np.int64)


def _create_word_index(entries: Sequence[str]) -> "WordIndex":
    from lmppl.tokenization.word_index import WordIndex

    reserved_ids = {b"\n": EOS_ID, b"<unk>": UNK_ID, b"<s>": UNK_ID, b"</s>": UNK_ID}
    ids = range(EOS_ID + 1, EOS_ID + 1 + len(entries))
    return WordIndex([*reserved_ids, *map(str.encode, entries)], [*reserved_ids.values(), *ids])
