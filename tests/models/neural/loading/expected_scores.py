"""The reference log-likelihood of a tiny model."""

import pytest
import reference
import tiny

TEXTS = tiny.SENTENCES[:3]


def compute_expected_score(model, texts=TEXTS):
    """Return the total log-likelihood of `texts`, as a value that compares equal within rounding."""
    return pytest.approx(sum(reference.score_texts(model, tiny.create_tokenizer(), texts)), rel=2e-5)
