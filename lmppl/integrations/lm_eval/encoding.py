"""Convert lm-eval's requests to token ids, by the rules of its `hf` model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lmppl.data.documents import Document, TextSegment
from lmppl.errors import InputError
from lmppl.tokenization.checkpoint import CheckpointTokenizer
from lmppl.utils.columns import Ints

TEXTS_PER_BATCH = 1024  # bounds the tokenizer's memory


@dataclass(frozen=True)
class EncodedRequest:
    input_ids: Ints
    target_count: int  # of the ids at the end


@dataclass(frozen=True)
class RequestEncoder:
    tokenizer: CheckpointTokenizer
    prefix_id: int | None  # the context of a text that has none
    prefix_text: str | None  # `prefix_id`, decoded
    add_bos_token: bool | None  # None to add the tokenizer's default special tokens

    def encode_pairs(self, pairs: Sequence[tuple[str, str]], max_length: int) -> list[EncodedRequest]:
        """Encode (context, continuation) pairs, and truncate each on the left to `max_length` inputs."""
        contexts = [context.rstrip() for context, _ in pairs]  # trailing whitespace is scored
        joined_texts = [context + continuation for context, continuation in pairs]
        ids_by_text = self._encode_texts([*contexts, *joined_texts])
        requests, truncated_count = [], 0
        for pair, context, text in zip(pairs, contexts, joined_texts, strict=True):
            if pair[0]:
                context_ids = self._add_special_ids(context, ids_by_text[context])
                target_ids = self._add_special_ids(text, ids_by_text[text])[len(context_ids) :]
            else:
                context_ids, target_ids = self._get_prefix_ids(), ids_by_text[text]
                if np.array_equal(target_ids[:1], context_ids):
                    target_ids = target_ids[1:]
            _validate_pair(pair, len(context_ids), len(target_ids), max_length)
            truncated_count += len(context_ids) + len(target_ids) > max_length + 1
            requests.append(
                EncodedRequest(np.concatenate([context_ids, target_ids])[-max_length - 1 :], len(target_ids))
            )
        if truncated_count:
            logging.getLogger("lmppl").warning(
                "%d of %d requests exceed max_length=%d, so their contexts are truncated on the left.",
                truncated_count,
                len(pairs),
                max_length,
            )
        return requests

    def encode_documents(self, texts: Sequence[str]) -> list[EncodedRequest]:
        """Encode the texts of rolling requests. Every token after the prefix is a target, even an added BOS."""
        ids_by_text = self._encode_texts(texts)
        target_arrays = (self._add_special_ids(text, ids_by_text[text]) for text in texts)
        return [
            EncodedRequest(np.concatenate([self._get_prefix_ids(), ids]), len(ids)) for ids in target_arrays
        ]

    def _encode_texts(self, texts: Sequence[str]) -> dict[str, Ints]:
        """Encode each distinct text once, without adding special tokens."""
        distinct_texts, ids_by_text = list(dict.fromkeys(texts)), dict[str, Ints]()
        for start in range(0, len(distinct_texts), TEXTS_PER_BATCH):
            batch = distinct_texts[start : start + TEXTS_PER_BATCH]
            encoded = self.tokenizer.encode([TextSegment(Document(""), text) for text in batch], True)
            ids_by_text.update(zip(batch, np.split(encoded.ids, np.cumsum(encoded.counts)[:-1]), strict=True))
        return ids_by_text

    def _add_special_ids(self, text: str, ids: Ints) -> Ints:
        """Add the tokenizer's own special tokens, unless `text` begins with the prefix, as a chat does."""
        if self.add_bos_token is False or (
            self.prefix_text is not None and text.startswith(self.prefix_text)
        ):
            return ids
        prefix_ids, suffix_ids = self.tokenizer.special_ids.prefix_ids, self.tokenizer.special_ids.suffix_ids
        if (
            self.add_bos_token
            and not prefix_ids
            and (bos_id := self.tokenizer.select_bos_id("bos")) is not None
        ):
            prefix_ids = (bos_id,)
        return np.concatenate([np.array(prefix_ids, ids.dtype), ids, np.array(suffix_ids, ids.dtype)])

    def _get_prefix_ids(self) -> Ints:
        if self.prefix_id is None:
            raise InputError(
                f"{self.tokenizer.name} has neither a BOS nor an EOS token to put before a text that has no "
                "context. Add prefix_token_id=N to the model's arguments."
            )
        return np.array([self.prefix_id], np.int32)


def _validate_pair(pair: tuple[str, str], context_count: int, target_count: int, max_length: int) -> None:
    if context_count and 0 < target_count <= max_length:
        return
    request = f"The request with context {pair[0][-40:]!r} and continuation {pair[1][:40]!r}"
    if target_count > max_length:
        raise InputError(
            f"{request} has {target_count:,} tokens to score, over max_length={max_length}. Raise max_length."
        )
    raise InputError(
        f"{request} has no tokens in its {'continuation' if context_count else 'context'}. "
        "Check the task's doc_to_text, doc_to_choice and target_delimiter."
    )
