"""Divide the scoring of each chunk among the processes of a training run, which all receive every score."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, cast

from lmppl.config.settings import Settings
from lmppl.models.base import DelegatingScorer, Scorer, ScoringSession, TokenScores
from lmppl.windowing.chunks import Chunk

AllGather = Callable[[list[TokenScores]], list[list[TokenScores]]]


class PartitionedScorer(DelegatingScorer):
    """Scores one partition of the windows, and gathers the others. Every process must read the same corpus."""

    def __init__(self, scorer: Scorer, rank: int, world_size: int, all_gather: AllGather) -> None:
        super().__init__(scorer, scorer.tokenizer)
        self._partition, self._all_gather = (rank, world_size), all_gather

    @contextmanager
    def open_session(self, settings: Settings, reference: Scorer | None) -> Iterator[ScoringSession]:
        with self.delegate.open_session(settings, reference) as session:
            yield cast(ScoringSession, _PartitionedSession(session, self._partition, self._all_gather))


class _PartitionedSession:
    """A proxy for `session`, whose precision and notes can change while it scores."""

    def __init__(self, session: ScoringSession, partition: tuple[int, int], all_gather: AllGather) -> None:
        self._session, self._partition, self._all_gather = session, partition, all_gather

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def score(self, chunk: Chunk) -> Iterable[TokenScores]:
        return self._gather_scores(self._session.score(chunk.select_partition(*self._partition)))

    def _gather_scores(self, batches: Iterable[TokenScores]) -> Iterator[TokenScores]:
        yield from chain.from_iterable(self._all_gather(list(batches)))
