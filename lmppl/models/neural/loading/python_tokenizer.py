"""An lmppl tokenizer for a transformers tokenizer that has no Rust backend."""

import json
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lmppl.data.documents import TextSegment
from lmppl.tokenization.base import EncodedBatch
from lmppl.tokenization.checkpoint import CheckpointTokenizer, SpecialTokens
from lmppl.tokenization.token_bytes import TokenBytes, compute_undecoded_fraction, decode_sentencepiece_token
from lmppl.utils.hashing import compute_short_hash

_TARGET_MODE_LOCK = threading.Lock()  # held while a tokenizer is switched to target mode


class PythonTokenizer(CheckpointTokenizer):
    """The wrapped tokenizer returns no offsets, so each token's text is searched for in the input."""

    def __init__(
        self, name: str, tokenizer: Any, specials: SpecialTokens, chat: Any, is_target: bool
    ) -> None:
        super().__init__(name, specials, chat)
        self._tokenizer, self.vocab_size, self._is_target = tokenizer, len(tokenizer), is_target
        self._token_texts: dict[int, str] = {}
        self.is_lossless = "A" in tokenizer.decode(self._encode_text("A", False))

    def _encode_text(self, text: str, special_tokens: bool) -> list[int]:
        kwargs = {} if special_tokens else {"split_special_tokens": True}
        if not self._is_target:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False, **kwargs)
        with _TARGET_MODE_LOCK:
            return self._tokenizer(
                text_target=text, add_special_tokens=False, verbose=False, **kwargs
            ).input_ids

    def encode(self, segments: Sequence[TextSegment], special_tokens: bool = False) -> EncodedBatch:
        ends: list[int] = []
        ids, counts, word_starts, undecoded_fractions = [], [], [], []
        for segment in segments:
            token_ids = self._encode_text(segment.left_context + segment.text, special_tokens)
            decoded = self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
            undecoded_fractions.append(
                compute_undecoded_fraction(segment.left_context + segment.text, decoded)
            )
            token_ids = (
                token_ids[len(self._encode_text(segment.left_context, special_tokens)) :]
                if segment.left_context
                else token_ids
            )
            offset, is_unmatched = 0, False
            for token in token_ids:
                if token not in self._token_texts:
                    text = self._tokenizer.decode([token])
                    self._token_texts[token] = text.strip() or text
                text = self._token_texts[token]
                match_offset = segment.text.find(text, offset, offset + len(text) + 64) if text else -1
                if is_unmatched and match_offset > offset:  # the skipped text belongs to the unmatched tokens
                    ends[-1] = offset = match_offset
                word_starts.append(offset == 0 or match_offset > offset)
                is_unmatched = match_offset < 0
                offset = offset if match_offset < 0 else match_offset + len(text)
                ends.append(offset)
            ids += token_ids
            counts.append(len(token_ids))
        return EncodedBatch(
            np.array(ids, np.int32),
            np.array(ends, int),
            np.array(counts),
            np.array(word_starts, bool),
            undecoded_fractions=np.array(undecoded_fractions),
        )

    @cached_property
    def token_bytes(self) -> TokenBytes:
        specials = set(self._tokenizer.all_special_ids)
        return TokenBytes(
            [
                decode_sentencepiece_token("" if token_id in specials else self.id_to_token(token_id))
                for token_id in range(self.vocab_size)
            ],
            is_exact=False,
        )

    def id_to_token(self, token: int) -> str:
        return self._tokenizer.convert_ids_to_tokens(int(token))

    @cached_property
    def fingerprint(self) -> str:
        return compute_short_hash(
            json.dumps([type(self._tokenizer).__name__, sorted(self._tokenizer.get_vocab().items())])
        )
