"""Detect a copy of a corpus, or of one of its files, in any format, compression, encoding or line division."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import xxhash

from lmppl.data.corpus import Corpus
from lmppl.data.documents import BagOfWords, TokenIds
from lmppl.data.reader import CorpusReader
from lmppl.data.sharding import Shard, create_single_shard

PREFIX_BYTES = 1 << 10  # contents that differ within these are not read further


@dataclass
class _Content:
    """The text of a shard without its whitespace, or its token ids."""

    corpus: Corpus
    shard: Shard

    @cached_property
    def prefix(self) -> bytes:
        prefix = b""
        for block in self._iter_blocks():
            if len(prefix := prefix + block) >= PREFIX_BYTES:
                break
        return prefix[:PREFIX_BYTES]

    @cached_property
    def digest(self) -> bytes:
        digest = xxhash.xxh3_128()
        for block in self._iter_blocks():
            digest.update(block)
        return digest.digest()

    def _iter_blocks(self) -> Iterator[bytes]:
        for document in CorpusReader(self.corpus, self.shard).iter_documents():
            if isinstance(document.text, TokenIds):
                yield from (ids.astype("<i8").tobytes() for ids, _ in document.text.blocks)
            elif isinstance(document.text, BagOfWords):
                yield document.text.as_bytes()
            else:
                texts = [document.context or "", *(message["content"] for message in document.messages or ())]
                yield from map(_remove_whitespace, texts)
                yield from map(_remove_whitespace, document.iter_blocks())


def has_common_content(first: Corpus, second: Corpus) -> bool:
    """Return True if `first` or one of its files has the content of `second` or of one of its files.

    Data that can be read only once is not compared.
    """
    if not (first.is_rereadable and second.is_rereadable):
        return False
    contents_by_prefix: dict[bytes, list[_Content]] = {}
    for content in _iter_contents(first):
        contents_by_prefix.setdefault(content.prefix, []).append(content)
    return any(
        content.digest == candidate.digest
        for content in _iter_contents(second)
        for candidate in contents_by_prefix.get(content.prefix, ())
    )


def _iter_contents(corpus: Corpus) -> Iterator[_Content]:
    """Yield the non-empty content of `corpus`, and of each of its files."""
    file_shards = [Shard((file,)) for file in corpus.files] if len(corpus.files) > 1 else []
    contents = (_Content(corpus, shard) for shard in [create_single_shard(corpus), *file_shards])
    return (content for content in contents if content.prefix)


def _remove_whitespace(text: str) -> bytes:
    return "".join(text.split()).encode(errors="surrogatepass")
