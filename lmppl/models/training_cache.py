"""Objects that the baselines of one run share, so that the training corpus is read and counted once."""

from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import Settings, get_setting_names
from lmppl.data.corpus import Corpus
from lmppl.tokenization.base import Tokenizer
from lmppl.utils.hashing import hash_values
from lmppl.utils.memoization import Memo


class TrainingCache(Memo):
    def __init__(self, default_tokenizer: Tokenizer | None) -> None:
        super().__init__()
        self.default_tokenizer = default_tokenizer  # the tokenizer of the run's first neural model

    def get_training_corpus(self, settings: Settings) -> Corpus:
        """Return the `--train` corpus. A stream is materialized, because it may be read several times."""

        def materialize_corpus() -> Corpus:
            corpus = Corpus.from_training_settings(settings)
            corpus.materialize()
            return corpus

        source = self.get_or_create(
            (Corpus, settings.get_cache_key(["train", "subset", "streaming"])), materialize_corpus
        )
        return self.get_or_create(
            (source, settings.get_cache_key(get_setting_names(SettingFlag.READS_TRAINING))),
            lambda: source.as_training_corpus(settings),
        )


def hash_training_corpus(corpus: Corpus, settings: Settings, *extra_values: object) -> str | None:
    """Hash the content of `corpus`, the settings for reading it, and any `extra_values` that affect its counts."""
    content_hash = corpus.compute_hash()
    # At its default, `split_at_eos` is omitted, so that it changes no signature.
    unhashed_names = {"streaming"} if settings.split_at_eos else {"streaming", "split_at_eos"}
    return content_hash and hash_values(
        [
            content_hash,
            settings.get_cache_key(get_setting_names(SettingFlag.READS_TRAINING) - unhashed_names),
            extra_values,
        ]
    )
