"""The uniform baseline, which depends only on the vocabulary size."""

import math

import numpy as np

from lmppl.config.settings import Settings
from lmppl.errors import InputError
from lmppl.models.base import Identity
from lmppl.models.baseline import BaselineScorer
from lmppl.models.training import TrainingText, get_training_text
from lmppl.models.training_cache import TrainingCache
from lmppl.utils.columns import Floats
from lmppl.windowing.chunks import Chunk


class UniformScorer(BaselineScorer):
    """Assign every token the same probability, so the perplexity equals `vocab_size`."""

    name = "uniform"

    def __init__(self, training: TrainingText) -> None:
        self.training, self.tokenizer = training, training.tokenizer
        self.supported_settings = BaselineScorer.supported_settings | training.supported_settings

    def identity(self) -> Identity | None:
        if not self.training.learns_vocabulary:
            return {}
        return {"train": self.training.identity} if self.training.identity else None

    def compute_target_log_probs(self, chunk: Chunk) -> Floats:
        return np.full(len(chunk.target_indices), -math.log(self.tokenizer.vocab_size))


def create_uniform_scorer(name: str, settings: Settings, cache: TrainingCache) -> UniformScorer:
    if name != UniformScorer.name:
        raise InputError(f"No model {name!r}. Name uniform alone: its size is that of the vocabulary.")
    training = get_training_text(settings, cache)
    if training.learns_vocabulary and training.corpus is None and not training.explicit_words:
        raise InputError(
            "uniform needs a vocabulary. Add --train with text to build it from, "
            "--tokenizer with byte or a Hub id, or a neural model."
        )
    return UniformScorer(training)
