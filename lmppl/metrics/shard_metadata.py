"""The result of one shard: its chunks and its metadata."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Self

from lmppl.data.read_stats import ReadStats
from lmppl.errors import LmpplError
from lmppl.metrics.tables import Row
from lmppl.models.base import Identity

MAX_NOTES = 20


@dataclass
class ShardMetadata:
    identity: Identity  # of the model and its tokenizer
    measure: str
    precision: str
    drift: float | None
    corpus_nats: float
    notes: list[str]
    result_fields: Row
    seconds: float  # to read, score and aggregate; excludes loading the model
    read_stats: ReadStats = field(default_factory=ReadStats)

    def merge(self, later: Self) -> Self:
        """Add the metadata of a later shard in place, and return `self`."""
        if self.precision != later.precision:
            raise LmpplError(
                f"Shards were scored in both {self.precision} and {later.precision}, on different device types. "
                "Use --precision exact, or one device type and a new output directory."
            )
        self.notes = list(dict.fromkeys(self.notes + later.notes))[:MAX_NOTES]
        self.seconds += later.seconds
        self.read_stats.merge(later.read_stats)
        return self


class ShardResult[T]:
    """Chunks are produced on demand and can be iterated once, so memory does not grow with the shard."""

    def __init__(self, source: Generator[T, None, ShardMetadata]) -> None:
        # The iterator must not refer to `self`: a reference cycle would keep `source`, and so a model, alive.
        self._metadata: list[ShardMetadata] = []
        self.chunks = _iter_chunks(source, self._metadata.append)

    def get_metadata(self) -> ShardMetadata:
        """Return the metadata. It is known only after the last chunk, so any unread chunks are discarded."""
        deque(self.chunks, 0)
        return self._metadata[0]


def _iter_chunks[T](
    source: Generator[T, None, ShardMetadata], set_metadata: Callable[[ShardMetadata], None]
) -> Iterator[T]:
    set_metadata((yield from source))
