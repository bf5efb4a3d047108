"""A `Scorer` subclass may have a transformers tokenizer."""

import numpy as np
import pytest
import tiny

import lmppl


class TokenLengthScorer(lmppl.Scorer):
    """Calls a method that only a transformers tokenizer has."""

    tokenizer = tiny.create_tokenizer()

    def log_probs(self, inputs, targets):
        return [-len(token) for token in self.tokenizer.convert_ids_to_tokens(targets.tolist())]

    def identity(self):
        return {"revision": "v2"}


def test_a_subclass_keeps_its_transformers_tokenizer():
    scorer, text = TokenLengthScorer(), tiny.SENTENCES[0]
    results = [
        lmppl.evaluate(scorer, [text], window=4),
        lmppl.evaluate(lmppl.load(scorer), [text]),
        lmppl.compare([scorer, "uniform"], [text], tokenizer="byte")[0],
    ]
    for result in results:
        assert (result.log_likelihood, result.tokens) == (-len(text), len(scorer.tokenizer.encode(text)))
        assert result.resolved["revision"] == "v2"
    assert scorer.tokenizer is TokenLengthScorer.tokenizer


class ConstantScorer(lmppl.Scorer):
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def log_probs(self, inputs, targets):
        return -np.ones(len(targets))


def test_a_tokenizer_may_be_a_name(checkpoint):
    assert lmppl.evaluate(ConstantScorer("byte"), ["café"]).tokens == 5
    expected = len(tiny.create_tokenizer().encode("the river"))
    assert lmppl.evaluate(ConstantScorer(checkpoint), ["the river"]).tokens == expected


@pytest.mark.parametrize("tokenizer", [None, "word"])
def test_a_missing_tokenizer_is_an_error(tokenizer):
    with pytest.raises(lmppl.InputError, match=f"ConstantScorer.tokenizer is {tokenizer!r}"):
        lmppl.evaluate(ConstantScorer(tokenizer), ["a"])
