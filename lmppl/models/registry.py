"""Create a scorer from a model name or object. A new model family needs a module and a `MODEL_REGISTRY` entry."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

from lmppl.config.settings import SettingError, Settings
from lmppl.data.sources.filesystem import HTTP_PREFIXES, expand_checkpoint_glob
from lmppl.errors import InputError
from lmppl.models.archive import is_archive, read_header
from lmppl.models.base import Identity, Scorer
from lmppl.models.custom_scorer import adapt_scorer
from lmppl.models.training_cache import TrainingCache
from lmppl.tokenization.base import Tokenizer
from lmppl.utils.file_io import expand_path, get_extension


@dataclass(frozen=True)
class ModelLoader:
    matches: Callable[[Any], bool]
    # Import path of a function `(model, settings, training_cache) -> Scorer`. It is imported on first use,
    # so that baselines do not import torch.
    factory_path: str

    @property
    def is_neural(self) -> bool:
        return self.factory_path.startswith("neural")


def _match_prefix(prefix: str) -> Callable[[Any], bool]:
    return lambda model: model.partition(":")[0] == prefix


def _match_archive_family(family: str) -> Callable[[Any], bool]:
    return lambda name: is_archive(path := expand_path(name)) and read_header(path)["family"] == family


def _is_kenlm_binary(name: str) -> bool:
    if not (path := expand_path(name)).is_file():
        return False
    with path.open("rb") as file:
        return file.read(8) == b"mmap lm "


def _is_arpa(name: str) -> bool:
    """Treat any remaining file as ARPA, because that reader gives the most specific error."""
    path = expand_path(name)
    return (
        get_extension(name) != ".gguf"
        if path.is_file()
        else get_extension(name) in (".arpa", ".lm", ".bin", ".binary", ".klm") and not path.is_dir()
    )


# The first matching loader is used.
MODEL_REGISTRY = (
    ModelLoader(callable, "neural.loading.in_memory:create_in_memory_scorer"),
    ModelLoader(lambda model: not isinstance(model, str), "topic.adapters:create_in_memory_topic_scorer"),
    ModelLoader(lambda name: name.startswith(HTTP_PREFIXES), "remote.scorer:create_remote_scorer"),
    ModelLoader(_match_prefix("uniform"), "uniform:create_uniform_scorer"),
    ModelLoader(_match_prefix("ngram"), "ngram.fitted:create_fitted_ngram_scorer"),
    ModelLoader(_match_prefix("lda"), "topic.fitted:create_fitted_topic_scorer"),
    ModelLoader(_match_archive_family("ngram"), "ngram.serialization:create_archived_ngram_scorer"),
    ModelLoader(_match_archive_family("topics"), "topic.serialization:create_saved_topic_scorer"),
    ModelLoader(_is_kenlm_binary, "ngram.kenlm_binary:create_kenlm_scorer"),
    ModelLoader(_is_arpa, "ngram.serialization:create_arpa_scorer"),
    ModelLoader(lambda name: True, "neural.factories:create_checkpoint_scorer"),
)


def find_loader(model: Any) -> ModelLoader:
    return next(loader for loader in MODEL_REGISTRY if loader.matches(model))


def expand_model_name(model: Any) -> list[Any]:
    """Expand a glob to its matches, and a list such as `lda:5,10` to its models and their baselines."""
    model = os.fspath(model) if isinstance(model, os.PathLike) else model
    if isinstance(model, str) and (matches := expand_checkpoint_glob(model)) is not None:
        if not matches:
            raise InputError(f"No checkpoint matches {model!r}. Check the path.")
        return matches
    if not (isinstance(model, str) and model.startswith(("lda:", "ngram:")) and "," in model):
        return [model]
    family, _, sizes = model.partition(":")
    baselines = ["unigram", "uniform"] if family == "lda" else []
    return [f"{family}:{size.strip()}" for size in dict.fromkeys([*sizes.split(","), *baselines])]


def create_scorer(model: Any, settings: Settings, cache: TrainingCache | None = None) -> Scorer:
    """Create a scorer without loading weights or fitting."""
    if isinstance(model, Scorer):
        return adapt_scorer(model.refresh_snapshot())
    cache = cache or TrainingCache(None)
    scorer: Scorer = resolve_name(f"lmppl.models.{find_loader(model).factory_path}")(model, settings, cache)
    scorer.settings = settings
    if isinstance(model, str):
        scorer.recreate = partial(_recreate_scorer, model, settings, cache.default_tokenizer)
    return scorer


def create_scorers(models: Sequence[tuple[Any, Settings]]) -> list[Scorer]:
    """Create the scorers of one run. Baselines default to the tokenizer of the first neural model."""
    scorers = [
        create_scorer(model, settings) if isinstance(model, Scorer) or find_loader(model).is_neural else None
        for model, settings in models
    ]
    default_tokenizer = next(
        (scorer.tokenizer for scorer in scorers if scorer and "device" in scorer.supported_settings), None
    )
    cache = TrainingCache(default_tokenizer)
    return [scorer or create_scorer(*model, cache) for scorer, model in zip(scorers, models, strict=True)]


def create_reference_scorer(settings: Settings) -> Scorer:
    """Create the scorer for `--reference`."""
    source, *other_sources = expand_model_name(settings.reference)
    if not isinstance(source, Scorer) and not find_loader(source).is_neural:
        raise SettingError("reference", f"--reference must be a neural model, not {source}.")
    if other_sources:
        raise SettingError(
            "reference",
            f"--reference {settings.reference} matches {1 + len(other_sources)} checkpoints. Name one.",
        )
    values = {
        name: getattr(settings, name) for name in ("device", "ray", "trust_remote_code", "chat_template")
    }
    # A checkpoint's tokenizer takes precedence over a tokenizer object.
    if not isinstance(source, str) or isinstance(settings.tokenizer, str):
        values["tokenizer"] = settings.tokenizer
    if callable(source):  # a custom model has no config that gives its context length
        values["window"] = settings.window
    return create_scorer(source, Settings.parse(values | {"precision": settings.reference_precision}))


def _recreate_scorer(
    name: str, settings: Settings, default_tokenizer: Tokenizer | None, identity: Identity | None
) -> Scorer:
    scorer = create_scorer(name, settings, TrainingCache(default_tokenizer))
    if scorer.identity() != identity:
        raise InputError(
            f"{name} has changed since its scorer was created, or runs on another device here. Reload it."
        )
    return scorer
