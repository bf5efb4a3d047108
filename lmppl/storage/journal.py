"""Persist the scores of an unfinished shard, so that a resumed run scores no token twice."""

import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from lmppl.models.base import TokenScores
from lmppl.utils.file_io import open_atomic_writer
from lmppl.windowing.chunks import Chunk

COMMIT_SECONDS = 2.0
_INDICES_KEY = "slots"  # under which the files store `TokenScores.token_indices`


class ScoreJournal:
    """Scores are keyed by chunk and token index, which depend only on the text and the settings.

    So a run resumes with any batch size and worker count. It tokenizes and aggregates again.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._pending: dict[str, list[TokenScores]] = {}
        self._last_commit_time = time.monotonic()
        self._has_contexts = False  # in any chunk so far
        self._files: dict[str, list[Path]] = {}
        for file in directory.glob("[!.]*.npz"):
            self._files.setdefault(file.name.rpartition("_")[0], []).append(file)

    def compute_chunk_key(self, chunk: Chunk, precision: str) -> str:
        """Return the file name prefix of `chunk`. Call this for each chunk of the shard, in order."""
        self._has_contexts = self._has_contexts or any(document.context for document in chunk.documents)
        chunk_key = _get_bounded_key(chunk) if self._has_contexts else f"{chunk.index:06}"
        # `fast` may choose another precision on another device, and one result must not mix two.
        return f"{precision}_{chunk_key}"

    def read_scores(self, key: str) -> list[TokenScores]:
        return list(filter(None, map(_read_file, self._files.get(key, []))))

    @contextmanager
    def commit_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with suppress(OSError):  # the original error may be a full disk
                self.commit()
            raise

    def record_batches(self, key: str, batches: Iterable[TokenScores]) -> Iterator[TokenScores]:
        """Yield `batches`, and commit those received so far every `COMMIT_SECONDS`."""
        for scores in batches:
            self._pending.setdefault(key, []).append(scores)
            if time.monotonic() - self._last_commit_time >= COMMIT_SECONDS:
                self.commit()
            yield scores

    def commit(self) -> None:
        while self._pending:
            key = min(self._pending)
            scores = TokenScores.concatenate(self._pending.pop(key))
            with open_atomic_writer(self.directory / f"{key}_{uuid.uuid4().hex[:8]}.npz") as file:
                columns = {_INDICES_KEY: scores.token_indices.astype(np.int32)} | vars(scores)
                del columns["token_indices"]
                np.savez(file, **{name: column for name, column in columns.items() if column is not None})  # type: ignore[arg-type]
        self._last_commit_time = time.monotonic()


def _get_bounded_key(chunk: Chunk) -> str:
    """Return the chunk's index, the document and position of its first token, and its token count.

    Shared contexts move the boundaries of chunks. These values determine the token at each index, so scores that
    were stored under other boundaries are ignored.
    """
    position = int(chunk.position[0]) if len(chunk.tokens) else 0
    return f"{chunk.index:06}_{chunk.first_document}_{position}_{len(chunk.tokens)}"


def _read_file(file: Path) -> TokenScores | None:
    """Return None if the file is corrupt, which its checksums detect. Its tokens are then scored again."""
    try:
        with file.open("rb") as stream:
            columns = dict(np.load(stream, allow_pickle=False))
            return TokenScores(columns.pop(_INDICES_KEY), **columns)
    except Exception:  # a broken zip file raises errors of many kinds
        return None
