"""The parameters of a topic model from any library, and their validation."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lmppl.errors import InputError
from lmppl.utils.columns import Floats

TOP_WORDS = 10
MIN_DIRICHLET_PARAMETER = 1e-100  # inference overflows below this, or above its inverse


@dataclass
class TopicParameters:
    """A topic model's parameters. The last three fields are the inference options of the library that fitted it."""

    weights: Floats  # [topics, vocab_size], proportional to p(word | topic)
    prior: Floats  # the Dirichlet parameters of a document's mixture
    word_prior: Floats | None = None  # of a topic; with it, `weights` are the parameters of the posterior
    iterations: int = 100
    tolerance: float = 1e-3  # a document has converged once the mean change of its parameters is below this
    floor: float = 1e-200  # added to each word's probability, so far rarer words have no effect

    @classmethod
    def from_arrays(
        cls, weights: Any, prior: Any, word_prior: Any = None, **inference_options: Any
    ) -> "TopicParameters":
        """Validate array-like inputs and build the parameters. A prior may be a scalar."""
        weights = validate_rows(weights, "topics")
        if word_prior is not None:
            word_prior = _validate_prior(word_prior, weights.shape[1], "word")
            if weights.min() < MIN_DIRICHLET_PARAMETER:
                raise InputError("The topics' Dirichlet parameters must be above zero. Fit the model again.")
        return cls(weights, _validate_prior(prior, len(weights), "topic"), word_prior, **inference_options)

    @cached_property
    def top_words(self) -> list[list[int]]:
        """The ids of each topic's most probable words, in descending order of probability."""
        candidates = (np.argpartition(-row, min(TOP_WORDS, len(row)) - 1)[:TOP_WORDS] for row in self.weights)
        return [
            word_ids[np.lexsort((word_ids, -row[word_ids]))].tolist()
            for word_ids, row in zip(candidates, self.weights, strict=True)
        ]

    @cached_property
    def totals(self) -> Floats:
        return self.weights.sum(1)


def validate_rows(matrix: Any, name: str) -> Floats:
    """Return `matrix` as a float array, after checking that each row can be normalized to a distribution."""
    rows = _to_float_array(matrix.toarray() if hasattr(matrix, "toarray") else matrix)
    if rows.ndim != 2 or not rows.size:
        raise InputError(f"The {name} must be a matrix of numbers, with rows of one length.")
    with np.errstate(over="ignore", invalid="ignore"):
        sums = rows.sum(1)
    if not (is_valid := (rows.min(1) >= 0) & (sums > 0) & np.isfinite(sums)).all():
        raise InputError(
            f"Row {is_valid.argmin()} of the {name} is all zeros, or has a negative or non-finite value. "
            "Give probabilities or counts, not their logarithms."
        )
    return rows


def _validate_prior(prior: Any, size: int, axis_name: str) -> Floats:
    values = _to_float_array(prior)
    has_valid_shape = values.ndim <= 1 + (axis_name == "word") and values.shape[-1:] in ((), (size,))
    if not (
        has_valid_shape
        and ((values >= MIN_DIRICHLET_PARAMETER) & (values <= 1 / MIN_DIRICHLET_PARAMETER)).all()
    ):
        raise InputError(
            f"The prior must be a number above zero, or {size:,} of them: one for each {axis_name}."
        )
    return values * np.ones(size)


def _to_float_array(values: Any) -> Floats:
    try:
        return np.asarray(values, float)
    except (TypeError, ValueError):
        return np.array(np.nan)
