"""Predict the choice of each multiple-choice record from the log-likelihoods of its candidates."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lmppl.data.choices import Candidate
from lmppl.metrics.statistics import SufficientStats
from lmppl.metrics.tables import ColumnTable
from lmppl.utils.columns import Bools, Floats, Ints
from lmppl.windowing.chunks import Chunk


@dataclass
class ChoicePredictions:
    """The predictions for the records of one chunk."""

    # One entry per candidate.
    record_indices: Ints  # within the chunk
    log_likelihoods: Floats
    # One entry per record.
    starts: Ints  # the index of its first candidate
    labels: Ints
    predictions: Ints
    normalized_predictions: Ints  # by log-likelihood per character
    is_tied: Bools  # whether the correct candidate shares the highest log-likelihood with another

    @classmethod
    def from_candidates(
        cls, candidates: Sequence[Candidate], stats: SufficientStats, protocol_name: str
    ) -> Self:
        """Rank `candidates`, which are complete records in order. `stats` has one entry per candidate."""
        is_first = np.array([candidate.choice_index == 0 for candidate in candidates])
        starts, record_indices = np.flatnonzero(is_first), np.cumsum(is_first) - 1
        labels = np.array([candidates[start].label for start in starts.tolist()])
        # A sum over fewer tokens is higher, so a candidate that the model can't score gets probability zero.
        log_likelihoods = np.where(np.equal(stats.unpredicted, 0) & (stats.tokens > 0), -stats.nats, -np.inf)
        with np.errstate(divide="ignore", invalid="ignore"):
            normalized = log_likelihoods / [candidate.char_count for candidate in candidates]

        # lm-eval predicts the first of tied choices. On minimal pairs, that would count every tie as correct.
        tie_breakers = [0 if protocol_name == "lm-eval" else _hash_candidate(each) for each in candidates]

        def find_best(scores: Floats) -> Ints:
            return np.lexsort((tie_breakers, -scores, record_indices))[starts] - starts

        predictions = find_best(log_likelihoods)
        is_best = log_likelihoods == log_likelihoods[starts + predictions][record_indices]
        is_tied = is_best[starts + labels] & (np.bincount(record_indices, is_best) > 1)
        return cls(
            record_indices, log_likelihoods, starts, labels, predictions, find_best(normalized), is_tied
        )

    def get_correct_indices(self) -> Ints:
        """Return the index of each record's correct candidate."""
        return self.starts + self.labels

    def create_record_chunk(self, chunk: Chunk, first_record: int) -> Chunk:
        """Return a view of the candidates' `chunk` with one document per record: its correct candidate."""
        indices = self.get_correct_indices()
        return replace(
            chunk,
            documents=[chunk.documents[index] for index in indices.tolist()],
            first_document=first_record,
            document_offsets=chunk.document_offsets[indices],
            tokens=replace(chunk.tokens, document=self.record_indices[chunk.tokens.document]),
        )

    def compute_stats(self) -> SufficientStats:
        """Return the choice statistics, with one entry per record."""
        return SufficientStats(
            choice_records=np.ones(len(self.labels)),
            correct_choices=self.predictions == self.labels,
            correct_choices_norm=self.normalized_predictions == self.labels,
            tied_choices=self.is_tied,
        )

    def build_columns(self) -> ColumnTable:
        """Return the columns that `--choices` adds to the rows by document."""
        return {
            "label": self.labels,
            "prediction": self.predictions,
            "prediction_norm": self.normalized_predictions,
            "choice_log_likelihoods": [
                row.tolist() for row in np.split(self.log_likelihoods, self.starts[1:])
            ],
        }


def _hash_candidate(candidate: Candidate) -> int:
    """Return a pseudo-random number that depends on the content of `candidate`, but not on its index."""
    content = f"{candidate.context}{candidate.text}{candidate.messages}".encode()
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())
