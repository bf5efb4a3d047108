"""Factories for neural scorers, which defer importing torch for as long as possible."""

from concurrent.futures import ThreadPoolExecutor

from lmppl.config.model_kwargs import parse_model_kwargs
from lmppl.config.settings import Settings
from lmppl.models.base import Scorer
from lmppl.models.training_cache import TrainingCache
from lmppl.utils.hub import Repository, is_cached


def create_checkpoint_scorer(name: str, settings: Settings, cache: TrainingCache) -> Scorer:
    subfolder = parse_model_kwargs(settings.model_kwargs).get("subfolder") or ""
    with ThreadPoolExecutor(1) as pool:
        # Query the Hub while torch is imported.
        is_in_cache, repo = is_cached(name), pool.submit(Repository.from_model_name, name, subfolder)
        if not is_in_cache:  # but reject an invalid name before the import
            repo.result()
        from lmppl.models.neural.loading.checkpoint_scorer import CheckpointScorer

    return CheckpointScorer(name, repo.result(), settings)
