"""N-gram models that are fitted on the training text."""

import re
from functools import cached_property
from pathlib import Path

from lmppl.config.settings import SettingError, Settings
from lmppl.errors import InputError
from lmppl.models.base import Identity
from lmppl.models.ngram.counts import NgramCounter
from lmppl.models.ngram.scorer import LoadedModel, NgramScorer
from lmppl.models.ngram.serialization import is_arpa_name, save_archive
from lmppl.models.ngram.smoothing import estimate_levels
from lmppl.models.ngram.trie import MAX_ORDER, TrieLevel
from lmppl.models.training import get_training_text
from lmppl.models.training_cache import TrainingCache
from lmppl.tokenization.basic import BOS_ID, WordTokenizer


class FittedNgramScorer(NgramScorer):
    def __init__(self, order: int, counter: NgramCounter, settings: Settings) -> None:
        self.name, self.order, self.counter = f"ngram:{order}", order, counter
        self.training, self.tokenizer = counter.training, counter.training.tokenizer
        if "add_k" in settings.model_fields_set and "smoothing" not in settings.model_fields_set:
            raise SettingError("add_k", "--add-k is the k of add-k smoothing. Add --smoothing add-k.")
        self.add_k = {"kneser-ney": None, "add-k": settings.add_k, "laplace": 1.0, "mle": 0.0}[
            settings.smoothing
        ]
        fit_settings = (
            {"train", "smoothing", "add_k"} if settings.smoothing == "add-k" else {"train", "smoothing"}
        )
        self.supported_settings = (
            NgramScorer.supported_settings | self.training.supported_settings | fit_settings
        )
        counter.register_order(order)

    @cached_property
    def _estimate(self) -> tuple[list[TrieLevel], list[int]]:
        """The levels, and the orders that have the standard discounts."""
        return estimate_levels(self.counter.take_counts(self.order), self.add_k)

    def _get_notes(self) -> list[str]:
        orders = ", ".join(map(str, self._estimate[1]))
        note = (
            f"The training text is too small or too regular to estimate Kneser-Ney discounts for order "
            f"{orders}, so they are the standard ones: 0.5, 1 and 1.5."
        )
        return [note] if orders else []

    def load(self) -> LoadedModel:
        from lmppl.models.ngram.trie_index import IndexedTrie

        levels, fallback_orders = self._estimate
        details: Identity = (
            {"standard_discounts": ",".join(map(str, fallback_orders))} if fallback_orders else {}
        )
        return LoadedModel(IndexedTrie(levels), details, self._get_notes())

    def release(self) -> None:
        super().release()
        vars(self).pop("_estimate", None)

    def identity(self) -> Identity | None:
        return {"order": self.order, "train": self.training.identity} if self.training.identity else None

    def save(self, path: Path) -> list[str]:
        tokenizer = self.tokenizer
        if not is_arpa_name(path):
            save_archive(path, tokenizer, self._estimate[0], self._get_notes())
        elif isinstance(tokenizer, WordTokenizer) and self.add_k != 0:
            from lmppl.models.ngram.arpa_writer import write_arpa

            write_arpa(
                path,
                [*tokenizer.reserved_tokens, *tokenizer.entries, tokenizer.id_to_token(BOS_ID)],
                self._estimate[0],
            )
        else:
            unsupported_feature = (
                "a probability of zero" if self.add_k == 0 else f"the tokenizer {tokenizer.name}"
            )
            raise InputError(
                f"An ARPA file can't hold {unsupported_feature}. Save the model as NAME.lmppl instead."
            )
        return self._get_notes()


def create_fitted_ngram_scorer(name: str, settings: Settings, cache: TrainingCache) -> FittedNgramScorer:
    order = name.partition(":")[2]
    if not re.fullmatch("[0-9]{1,3}", order) or not 1 <= int(order) <= MAX_ORDER:
        raise InputError(f"{name[:40]} needs an order from 1 to {MAX_ORDER}, as in ngram:3.")
    if settings.train is None:
        raise InputError(
            f"{name} needs text to be fitted on. Add --train with a file, or name a saved model."
        )
    training = get_training_text(settings, cache)
    return FittedNgramScorer(
        int(order), cache.get_or_create((NgramCounter, training), lambda: NgramCounter(training)), settings
    )
