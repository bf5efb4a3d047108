"""Save and load topic models in the `.lmppl` format."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from lmppl.config.settings import Settings
from lmppl.models.archive import create_corrupt_archive_error, read_arrays, read_header, write_archive
from lmppl.models.topic.parameters import TopicParameters
from lmppl.models.topic.scorer import TopicLoader, TopicScorer
from lmppl.models.topic.vocabulary import TopicVocabulary
from lmppl.models.training_cache import TrainingCache
from lmppl.utils.file_io import expand_path
from lmppl.utils.hashing import hash_files

MAX_INFERENCE_OPTIONS = {"iterations": 10_000, "tolerance": 1.0, "floor": 1.0}


def save_model(path: Path, vocabulary: TopicVocabulary, topics: TopicParameters) -> None:
    header = {
        "words": vocabulary.words,
        "width": vocabulary.column_count,
        "keep_case": vocabulary.keep_case,
        "stop_words": sorted(vocabulary.stop_words),
        "inference": {name: getattr(topics, name) for name in MAX_INFERENCE_OPTIONS},
    }
    arrays = {
        "kept": vocabulary.kept,
        "ids": vocabulary.ids,
        "weights": topics.weights,
        "prior": topics.prior,
        "word_prior": topics.word_prior,
    }
    write_archive(
        path, "topics", header, {name: array for name, array in arrays.items() if array is not None}
    )


def create_saved_topic_scorer(name: str, settings: Settings, cache: TrainingCache) -> TopicScorer:
    """Create a scorer that preprocesses text with the options saved at training, regardless of `settings`."""
    path = expand_path(name)
    get_model = functools.cache(lambda: _load_model(path))
    # The hash is cached, because the scorer keeps the loaded model even if the file changes.
    identity = functools.cache(lambda: {"weights": hash_files([path])})
    loader = TopicLoader(
        lambda: get_model()[0], lambda: get_model()[1], identity=identity, release=get_model.cache_clear
    )
    return TopicScorer(name, loader)


def _load_model(path: Path) -> tuple[TopicVocabulary, TopicParameters]:
    header, arrays = read_header(path), read_arrays(path)
    try:
        vocabulary = _restore_vocabulary(header, arrays["kept"], arrays.get("ids"))
        inference_options = {
            name: type(maximum)(header["inference"][name]) for name, maximum in MAX_INFERENCE_OPTIONS.items()
        }
        if not all(0 < inference_options[name] <= maximum for name, maximum in MAX_INFERENCE_OPTIONS.items()):
            raise ValueError("its inference options are out of range")
        topics = TopicParameters.from_arrays(
            arrays["weights"], arrays["prior"], arrays.get("word_prior"), **inference_options
        )
        if topics.weights.shape[1] != len(vocabulary.entries):
            raise ValueError("its topic matrix does not match its vocabulary size")
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise create_corrupt_archive_error(path, error) from None
    return vocabulary, topics


def _restore_vocabulary(header: dict[str, Any], kept: np.ndarray, ids: np.ndarray | None) -> TopicVocabulary:
    words, column_count, stop_words = header["words"], header["width"], frozenset(header["stop_words"])
    terms = [column for column in (words, ids) if column is not None]
    is_valid = (
        kept.dtype == bool
        and {np.shape(column) for column in terms} == {(len(kept),), kept.shape}
        and isinstance(words, list | None)
        and all(isinstance(word, str) for word in [*(words or []), *stop_words])
        and (ids is None or (ids.dtype.kind == "i" and (np.diff(ids) > 0).all()))
        and isinstance(column_count, int | None)
    )
    if not is_valid:
        raise ValueError("its vocabulary is invalid")
    return TopicVocabulary(kept, words, ids, column_count, bool(header["keep_case"]), stop_words)
