"""Topic models fitted on the training documents: `lda:K`, and its unigram and uniform baselines."""

import functools
from importlib.metadata import version

import numpy as np

from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import Settings, get_setting_names
from lmppl.errors import InputError
from lmppl.models.base import Identity
from lmppl.models.topic.adapters import convert_sklearn_model
from lmppl.models.topic.parameters import TopicParameters
from lmppl.models.topic.scorer import TopicLoader, TopicScorer
from lmppl.models.topic.serialization import save_model
from lmppl.models.topic.training import TrainingDocuments
from lmppl.models.training_cache import TrainingCache

MAX_TOPICS = 10_000
BASELINES = ("unigram", "uniform")


def create_fitted_topic_scorer(name: str, settings: Settings, cache: TrainingCache) -> TopicScorer:
    variant = name.partition(":")[2]
    if variant not in BASELINES and not (
        variant.isdecimal() and len(variant) < 10 and 1 <= int(variant) <= MAX_TOPICS
    ):
        raise InputError(f"{name} needs a number of topics from 1 to {MAX_TOPICS:,}, as in lda:50.")
    if settings.train is None:
        raise InputError(f"{name} is fitted on training documents. Name them with --train.")
    corpus = cache.get_training_corpus(settings)
    count_settings = get_setting_names(SettingFlag.COUNTS_WORDS | SettingFlag.LIMITS_VOCABULARY)
    training = cache.get_or_create(
        (corpus, settings.get_cache_key(count_settings)), lambda: TrainingDocuments(corpus, settings)
    )
    get_parameters = functools.cache(lambda: _fit_parameters(variant, training, settings))

    def get_identity() -> Identity | None:
        fields = {"topics": None} if variant in BASELINES else {"scikit_learn": version("scikit-learn")}
        return fields | {"train": training.identity} if training.identity else None

    loader = TopicLoader(
        lambda: training.vocabulary,
        get_parameters,
        count_settings | ({"train"} if variant in BASELINES else {"train", "passes"}),
        get_identity,
        release=get_parameters.cache_clear,
        save=lambda path: save_model(path, training.vocabulary, get_parameters()),
    )
    return TopicScorer(name, loader)


def _fit_parameters(variant: str, training: TrainingDocuments, settings: Settings) -> TopicParameters:
    counts, vocab_size, unit_prior = training.counts, len(training.vocabulary.entries), np.ones(1)
    if variant == "uniform":
        return TopicParameters(np.ones((1, vocab_size)), unit_prior)
    if variant == "unigram":  # add-one smoothing, which equals the prior of `lda:1`
        return TopicParameters(
            np.bincount(counts.id, counts.count, vocab_size)[None] + 1.0, unit_prior, np.ones(vocab_size)
        )
    from lmppl.models.topic.lda import fit_lda  # scikit-learn is slow to import

    return convert_sklearn_model(fit_lda(counts, int(variant), settings.passes, settings.seed))
