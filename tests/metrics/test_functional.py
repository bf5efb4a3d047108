"""Test the metric functions against SciPy."""

import doctest
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import lmppl
from lmppl.metrics import functional

bases = st.sampled_from([2, 10, 3.5, math.e])
weights = st.lists(st.tuples(st.integers(0, 50), st.integers(1, 50)), min_size=1, max_size=12)


@given(weights.filter(lambda pairs: any(p for p, _ in pairs)), bases)
def test_entropy_and_cross_entropy_match_scipy(pairs, base):
    counts = np.array(pairs).T
    p, q = counts / counts.sum(1, keepdims=True)
    expected_cross_entropy = stats.entropy(p, base=base) + stats.entropy(p, q, base=base)
    sample = np.repeat(np.arange(len(p)), counts[0])
    assert lmppl.entropy(p, base) == pytest.approx(stats.entropy(p, base=base))
    assert lmppl.perplexity(p) == pytest.approx(base ** stats.entropy(p, base=base))
    assert lmppl.cross_entropy(p, q, base) == pytest.approx(expected_cross_entropy)
    assert lmppl.empirical_cross_entropy(sample, q, base) == pytest.approx(expected_cross_entropy)
    assert lmppl.perplexity_from_probs(q[sample]) == pytest.approx(base**expected_cross_entropy)
    assert lmppl.perplexity_from_log_probs(np.log(q[sample]) / math.log(base), base) == pytest.approx(
        base**expected_cross_entropy
    )


def test_a_matrix_gives_one_value_per_row():
    rows = [[0.5, 0.5], [1, 0]]
    assert lmppl.perplexity(rows) == pytest.approx([2, 1])
    assert lmppl.cross_entropy([1, 0], rows, 2) == pytest.approx([1, 0])


def test_a_float32_softmax_is_a_distribution():
    scores = np.exp(np.random.default_rng(0).normal(0, 4, 250_000).astype(np.float32))
    assert lmppl.entropy(scores / scores.sum()) == pytest.approx(stats.entropy(scores), rel=1e-4)


@pytest.mark.filterwarnings("error")
def test_a_zero_probability_gives_infinity():
    assert lmppl.cross_entropy([0.5, 0.5], [1, 0]) == lmppl.perplexity_from_probs([0.5, 0]) == math.inf
    assert lmppl.perplexity_from_log_probs([-1e6]) == math.inf


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("entropy", ([0.5, 0.6],), "sums to 1.1"),
        ("entropy", ([[0.5, 0.5], [0.2, 0.2]],), "sums to 0.4"),
        ("perplexity", ([1.5, -0.5],), "negative"),
        ("perplexity", ([3, 1],), "Divide counts"),
        ("entropy", ([],), "at least one"),
        ("entropy", ([math.nan, 1],), "no NaN"),
        ("entropy", ({"a": 1},), "list or array"),
        ("entropy", ([1], 1), "not a valid logarithm base"),
        ("entropy", ([1], "bits"), "not a valid logarithm base"),
        ("cross_entropy", ([1], [0.5, 0.5]), "same number of outcomes"),
        ("empirical_cross_entropy", ([2], [0.5, 0.5]), "from 0 to 1"),
        ("empirical_cross_entropy", (["a"], [0.5, 0.5]), "from 0 to 1"),
        ("perplexity_from_probs", ([-1.2],), "logarithm"),
        ("perplexity_from_log_probs", ([2.3],), "Negate"),
    ],
)
def test_invalid_arguments_are_rejected(function, arguments, message):
    with pytest.raises(lmppl.InputError, match=message):
        getattr(lmppl, function)(*arguments)


def test_docstring_examples_pass():
    outcome = doctest.testmod(functional)
    assert (outcome.attempted, outcome.failed) == (6, 0)
