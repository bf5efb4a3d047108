"""Adapt a user's `Scorer` subclass whose `tokenizer` is a transformers tokenizer or a name."""

from lmppl.errors import InputError
from lmppl.models.base import DelegatingScorer, Scorer
from lmppl.models.training import load_tokenizer
from lmppl.tokenization.base import Tokenizer


def adapt_scorer(scorer: Scorer) -> Scorer:
    """Return `scorer`, or a delegating scorer with lmppl's tokenizer interface. `scorer` keeps its own object."""
    source = getattr(scorer, "tokenizer", None)
    if isinstance(source, Tokenizer):
        return scorer
    tokenizer = None if source is None else load_tokenizer(source)
    if not isinstance(tokenizer, Tokenizer):  # `word` and `char` have no vocabulary until they are fitted
        raise InputError(
            f"{type(scorer).__name__}.tokenizer is {source!r}. Set it to a transformers tokenizer, a Hub id or 'byte'."
        )
    return DelegatingScorer(scorer, tokenizer)
