"""Define additive statistics, so that the same formulas apply to a token, a document, a group and a corpus."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lmppl.utils.columns import Ints

NATS_PER_UNIT = {"2": math.log(2), "e": 1.0, "10": math.log(10)}  # in one unit of each base
# A few undecodable characters in a corpus do not affect its bits per byte.
MAX_UNDECODED_FRACTION = 0.001


@dataclass
class SufficientStats:
    """Hold float64 sums. The fields are all scalars or all arrays of one length; the int 0 means all zeros."""

    nats: Any = 0  # negative log-likelihood
    tokens: Any = 0  # scored
    num_bytes: Any = 0  # of the source text that the scored tokens cover
    num_words: Any = 0
    undecoded_bytes: Any = 0  # source bytes that the tokens do not decode to; NaN if the text is unknown
    left_out: Any = 0  # tokens that the protocol or the model does not score
    unpredicted: Any = 0  # left-out targets to which the model assigns no probability
    zero_probability_tokens: Any = 0  # scored tokens of probability zero
    unknown: Any = 0  # tokens outside the vocabulary, scored or not
    known_tokens: Any = 0
    known_nats: Any = 0
    correct: Any = 0  # tokens that were the model's top-1 prediction
    kl_nats: Any = 0
    agreed: Any = 0  # tokens at which the model and the reference have the same top-1 prediction
    reference_nats: Any = 0
    probability_changes: Any = 0  # the target's probability, minus that under the reference
    squared_probability_changes: Any = 0
    documents: Any = 0
    scored_documents: Any = 0  # those with a scored token
    correct_documents: Any = 0  # those with every token correct
    truncated_context_tokens: Any = 0  # scored tokens whose window truncates their document's context
    perplexities: Any = 0  # of the scored documents
    choice_records: Any = 0  # documents that are multiple-choice records
    correct_choices: Any = 0  # those whose correct choice is the prediction
    correct_choices_norm: Any = 0  # the same, by log-likelihood per character
    tied_choices: Any = 0  # those whose correct choice shares the highest log-likelihood with another

    def _map_fields(self, function: Any) -> Self:
        return type(self)(
            **{name: function(value) for name, value in vars(self).items() if type(value) is not int}
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __getitem__(self, index: Any) -> Self:
        return self._map_fields(lambda column: column[index])

    def select_fields(self, names: Iterable[str]) -> Self:
        return type(self)(**{name: getattr(self, name) for name in names})

    def sum_segments(self, starts: Ints) -> Self:
        """Sum the contiguous segments that begin at the indices `starts`."""
        return self._map_fields(lambda column: np.add.reduceat(column, starts, dtype=float))

    def sum_by_label(self, labels: Ints, label_count: int) -> Self:
        """Sum by `labels`, which range from 0 to `label_count` - 1."""
        return self._map_fields(
            lambda column: np.bincount(labels, column, label_count).astype(float, copy=False)
        )

    def sum(self) -> Self:
        return self._map_fields(np.sum)

    def compute_loss(self, per_example: bool = False) -> Any:
        """Return the cross-entropy in nats per token, or per document if `per_example`."""
        return divide_or_nan(self.nats, self.scored_documents if per_example else self.tokens)

    def get_text_sizes(self) -> dict[str, Any]:
        """Return the byte and word counts of the source text, with None where token ids cannot be decoded to it."""
        sizes = {"bytes": np.asarray(self.num_bytes, np.int64), "words": np.asarray(self.num_words, np.int64)}
        is_unknown = np.isnan(self.undecoded_bytes)
        return (
            {name: np.where(is_unknown, np.array(None), count).tolist() for name, count in sizes.items()}
            if is_unknown.any()
            else sizes
        )

    def compute_metrics(self, lossless: bool, per_example: bool = False) -> dict[str, Any]:
        """Return the metrics that every aggregation level reports. NaN marks an undefined metric.

        Bits per byte and word perplexity require a `lossless` tokenizer, and tokens that decode to the text.
        """
        is_decodable = (
            lossless
            & np.equal(self.unknown, 0)
            & (self.undecoded_bytes <= MAX_UNDECODED_FRACTION * self.num_bytes)
        )
        text_nats = np.where(is_decodable, self.nats, np.nan)
        return {
            "perplexity": exp_or_inf(self.compute_loss(per_example)),
            "log_likelihood": 0.0 - self.nats,
            "bits_per_byte": divide_or_nan(text_nats / NATS_PER_UNIT["2"], self.num_bytes),
            "word_perplexity": exp_or_inf(divide_or_nan(text_nats, self.num_words)),
            "unknown_share": divide_or_nan(self.unknown, self.tokens + self.left_out),
            "known_perplexity": exp_or_inf(divide_or_nan(self.known_nats, self.known_tokens)),
        }


def divide_or_nan(numerator: Any, denominator: Any) -> Any:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(np.asarray(denominator) > 0, np.divide(numerator, denominator), np.nan)


def exp_or_inf(nats: Any) -> Any:
    """Return exp(`nats`), or infinity without a warning if that overflows."""
    with np.errstate(over="ignore"):
        return np.exp(nats)


def to_optional_float(value: Any) -> float | None:
    return None if math.isnan(value) else float(value)
