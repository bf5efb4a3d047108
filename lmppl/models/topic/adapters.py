"""Adapters for topic models that the caller fitted: gensim, scikit-learn, or a plain matrix."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lmppl.config.settings import Settings
from lmppl.data.formats.word_lists import read_words
from lmppl.errors import InputError
from lmppl.models.topic.parameters import TopicParameters, validate_rows
from lmppl.models.topic.preprocessing import read_stop_words
from lmppl.models.topic.scorer import TopicLoader, TopicScorer
from lmppl.models.topic.vocabulary import TopicVocabulary
from lmppl.models.training_cache import TrainingCache
from lmppl.utils.columns import Floats


@dataclass(eq=False)
class TopicMatrix:
    """A topic model from any tool, with either a `prior` or the documents' own `mixtures`.

    `topics` has a row for each topic and a column for each word, in proportion to p(word | topic).
    `vocabulary` names the columns, as a list, a mapping between words and ids, or a file; counts need none.
    `prior` is the Dirichlet parameter of a document's mixture: one number, or one for each topic.
    `mixtures` has a row for each scored document, in order, in proportion to p(topic | document).

    >>> model = lmppl.TopicMatrix([[0.9, 0.1], [0.2, 0.8]], ["cat", "tax"], prior=0.5)  # doctest: +SKIP
    >>> lmppl.evaluate(model, ["cat cat tax cat"]).perplexity  # doctest: +SKIP
    """

    topics: Any
    vocabulary: Any = None
    _: KW_ONLY
    prior: Any = None
    mixtures: Any = None


def create_in_memory_topic_scorer(model: Any, settings: Settings, cache: TrainingCache) -> TopicScorer:
    """Create a scorer for `model`. Types are matched by class name, so neither library has to be installed."""
    if isinstance(model, TopicMatrix):
        return TopicScorer("topic matrix", _create_matrix_loader(model, settings))
    if _is_instance_by_name(model, "LdaModel") and not _is_instance_by_name(model, "AuthorTopicModel"):
        words = partial(_get_gensim_words, model)
        loader = _create_loader(
            partial(_convert_gensim_model, model), words, partial(getattr, model, "num_terms"), settings
        )
        return TopicScorer(f"gensim:{model.num_topics}", loader)
    if _is_instance_by_name(model, "LatentDirichletAllocation"):
        loader = _create_loader(
            partial(convert_sklearn_model, model),
            _get_no_words,
            partial(_get_sklearn_vocab_size, model),
            settings,
        )
        return TopicScorer(f"scikit-learn:{_require_fitted(model).n_components}", loader)
    if (
        _is_instance_by_name(model, "Pipeline")
        and hasattr(model, "steps")
        and _is_instance_by_name(model[-1], "LatentDirichletAllocation")
    ):
        vectorizer = model[0]
        if (
            len(model) != 2
            or not _is_instance_by_name(vectorizer, "CountVectorizer")
            or _is_instance_by_name(vectorizer, "TfidfVectorizer")
            or vectorizer.binary
        ):
            raise InputError(
                "Perplexity needs counts. Put only a plain CountVectorizer before the topic model."
            )
        loader = TopicLoader(
            partial(_build_pipeline_vocabulary, model), partial(_convert_pipeline_model, model)
        )
        return TopicScorer(f"scikit-learn:{_require_fitted(model[1]).n_components}", loader)
    raise InputError(
        f"Can't score with a {type(model).__name__}. Pass a model's name, a neural model or function, a gensim or "
        "scikit-learn LDA model, an lmppl.TopicMatrix or an lmppl.Scorer."
    )


def _create_loader(
    get_topics: Callable[[], TopicParameters],
    get_words: Callable[[], Any],
    get_vocab_size: Callable[[], int],
    settings: Settings,
) -> TopicLoader:
    """Create a loader for a model whose text lmppl splits. If `get_words` returns None, `--vocabulary` applies."""
    supported_settings = {"keep_case", "stop_words"} | ({"vocabulary"} if get_words() is None else set())
    return TopicLoader(
        partial(_build_vocabulary, get_words, get_vocab_size, settings),
        get_topics,
        frozenset(supported_settings),
    )


def _build_vocabulary(
    get_words: Callable[[], Any], get_vocab_size: Callable[[], int], settings: Settings
) -> TopicVocabulary:
    source = settings.vocabulary if (model_words := get_words()) is None else model_words
    words = None if source is None else read_words(source, settings.encoding)
    return TopicVocabulary.create_unfiltered(
        get_vocab_size(), words, keep_case=settings.keep_case, stop_words=read_stop_words(settings)
    )


def _get_no_words() -> None:
    return None


def _create_matrix_loader(model: TopicMatrix, settings: Settings) -> TopicLoader:
    if (model.prior is None) == (model.mixtures is None):
        raise InputError("Give a TopicMatrix either a prior or the documents' mixtures.")
    words = partial(getattr, model, "vocabulary")
    loader = _create_loader(
        partial(_convert_matrix_model, model), words, partial(_get_matrix_vocab_size, model), settings
    )
    mixtures = None if model.mixtures is None else partial(_get_matrix_mixtures, model)
    return replace(loader, has_posterior=False, mixtures=mixtures)


def _convert_matrix_model(model: TopicMatrix) -> TopicParameters:
    return TopicParameters.from_arrays(model.topics, 1.0 if model.prior is None else model.prior)


def _get_matrix_vocab_size(model: TopicMatrix) -> int:
    return _convert_matrix_model(model).weights.shape[1]


def _get_matrix_mixtures(model: TopicMatrix) -> Floats:
    return validate_rows(model.mixtures, "mixtures")


def _get_gensim_words(model: Any) -> Any:
    return None if type(model.id2word).__name__ in ("FakeDict", "HashDictionary") else model.id2word


def _convert_gensim_model(model: Any) -> TopicParameters:
    inference_options = {
        "iterations": model.iterations,
        "tolerance": model.gamma_threshold,
        "floor": float(np.finfo(model.dtype).eps),
    }
    return TopicParameters.from_arrays(model.state.get_lambda(), model.alpha, model.eta, **inference_options)


def _build_pipeline_vocabulary(model: Any) -> TopicVocabulary:
    """Build a vocabulary that splits text with the pipeline's CountVectorizer."""
    vocab_size = _get_sklearn_vocab_size(model[1])
    words = read_words(model[0].get_feature_names_out(), "utf-8")
    return TopicVocabulary.create_unfiltered(vocab_size, words, analyzer=model[0].build_analyzer())


def _convert_pipeline_model(model: Any) -> TopicParameters:
    return convert_sklearn_model(model[1])


def _get_sklearn_vocab_size(model: Any) -> int:
    return _require_fitted(model).components_.shape[1]


def convert_sklearn_model(model: Any) -> TopicParameters:
    inference_options = {
        "iterations": model.max_doc_update_iter,
        "tolerance": model.mean_change_tol,
        "floor": float(np.finfo(_require_fitted(model).components_.dtype).eps),
    }
    return TopicParameters.from_arrays(
        model.components_, model.doc_topic_prior_, model.topic_word_prior_, **inference_options
    )


def _require_fitted(model: Any) -> Any:
    if not hasattr(model, "components_"):
        raise InputError("The scikit-learn model has not been fitted. Call fit() first.")
    return model


def _is_instance_by_name(model: Any, name: str) -> bool:
    return any(base.__name__ == name for base in type(model).__mro__)
