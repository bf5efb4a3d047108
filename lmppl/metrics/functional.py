"""Compute entropy, cross-entropy and perplexity of arrays.

A distribution lies along the last axis, so a matrix gives one value per row. `base` is "e" or a number above 1.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lmppl.errors import InputError
from lmppl.metrics.statistics import exp_or_inf
from lmppl.utils.columns import Floats

TOLERANCE = 1e-5  # of a sum of probabilities; a float32 softmax stays within it
Base = float | str
MetricValue = Any  # a float, or an array with one for each distribution


def entropy(distribution: ArrayLike, base: Base = "e") -> MetricValue:
    """Return H(p) = -sum p log p.

    >>> entropy([0.5, 0.25, 0.25], base=2)
    1.5
    """
    return cross_entropy(distribution, distribution, base)


def perplexity(distribution: ArrayLike) -> MetricValue:
    """Return exp H(p), the size of a uniform distribution with the same entropy. It is independent of the base.

    >>> round(perplexity([0.25, 0.25, 0.25, 0.25]), 9)
    4.0
    """
    return _unwrap_scalar(exp_or_inf(entropy(distribution)))


def cross_entropy(distribution: ArrayLike, model: ArrayLike, base: Base = "e") -> MetricValue:
    """Return H(p, q) = -sum p log q, where p is `distribution` and q is `model`.

    >>> cross_entropy([0.5, 0.5, 0], [0.5, 0.25, 0.25], base=2)
    1.5
    """
    p, q = _parse_distribution(distribution), _parse_distribution(model)
    shape_error = InputError(
        f"distribution has shape {p.shape} and model has shape {q.shape}. Pass the same number of outcomes."
    )
    if p.shape[-1] != q.shape[-1]:
        raise shape_error
    try:
        p, q = np.broadcast_arrays(p, q)
    except ValueError:
        raise shape_error from None
    return _unwrap_scalar(0.0 - (p * _compute_log(np.where(p > 0, q, 1))).sum(-1) / get_nats_per_unit(base))


def empirical_cross_entropy(sample: ArrayLike, model: ArrayLike, base: Base = "e") -> MetricValue:
    """Return the cross-entropy of `model` against the frequencies in `sample`, whose items index its outcomes.

    >>> empirical_cross_entropy([0, 0, 1, 2], [0.5, 0.25, 0.25], base=2)
    1.5
    """
    outcomes, outcome_count = np.asarray(sample), _parse_distribution(model).shape[-1]
    if (
        outcomes.dtype.kind not in "iub"
        or not outcomes.size
        or outcomes.min() < 0
        or outcomes.max() >= outcome_count
    ):
        raise InputError(
            f"sample must contain outcome indices of model: integers from 0 to {outcome_count - 1}."
        )
    return cross_entropy(
        np.bincount(outcomes.ravel().astype(int), minlength=outcome_count) / outcomes.size, model, base
    )


def perplexity_from_probs(probs: ArrayLike) -> MetricValue:
    """Return the inverse geometric mean of `probs`, the probabilities that a model assigned to the tokens of a text.

    >>> round(perplexity_from_probs([0.5, 0.125]), 9)
    4.0
    """
    return perplexity_from_log_probs(_compute_log(_parse_probabilities(probs)))


def perplexity_from_log_probs(log_probs: ArrayLike, base: Base = "e") -> MetricValue:
    """Return the perplexity of a text from its tokens' `log_probs`, which are logarithms to `base`.

    >>> round(perplexity_from_log_probs([-1, -3], base=2), 9)
    4.0
    """
    values = _parse_array(log_probs)
    if (values > TOLERANCE).any():
        raise InputError(f"log_probs must be at most 0, but contains {values.max():g}. Negate losses first.")
    return _unwrap_scalar(exp_or_inf(-values.mean(-1) * get_nats_per_unit(base)))


def _parse_array(values: ArrayLike) -> Floats:
    try:
        array = np.asarray(values, float)
    except (TypeError, ValueError):
        array = np.zeros(0)
    if not array.ndim or not array.size or np.isnan(array).any():
        raise InputError("Expected a list or array of numbers: at least one, and no NaN.")
    return array


def _parse_probabilities(values: ArrayLike) -> Floats:
    probs = _parse_array(values)
    if probs.min() < 0:
        raise InputError(
            f"A probability can't be negative, as {probs.min():g} is. Exponentiate logarithms first."
        )
    if probs.max() > 1 + TOLERANCE:
        raise InputError(
            f"A probability is at most 1, but one is {probs.max():g}. Divide counts by their sum."
        )
    return probs


def _parse_distribution(values: ArrayLike) -> Floats:
    probs = _parse_probabilities(values)
    sums = np.ravel(probs.sum(-1))
    if abs((worst_sum := sums[np.abs(sums - 1).argmax()]) - 1) > TOLERANCE:
        raise InputError(
            f"A distribution must sum to 1, but this sums to {worst_sum:.7g}. Divide it by its sum."
        )
    return probs


def get_nats_per_unit(base: Base) -> float:
    try:
        nats = 1.0 if base == "e" else math.log(float(base))
    except (TypeError, ValueError):
        nats = 0.0
    if not 0 < nats < math.inf:
        raise InputError(
            f"base={base!r} is not a valid logarithm base. Use 'e' or a number above 1, such as 2."
        )
    return nats


def _compute_log(probs: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log(probs)


def _unwrap_scalar(values: Any) -> MetricValue:
    return values if np.ndim(values) else float(values)
