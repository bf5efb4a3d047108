"""Log perplexity and lmppl's other metrics at each evaluation of a transformers Trainer."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from lmppl.config.settings import DataSettings, SettingError, Settings
from lmppl.data.corpus import Corpus, DataSource
from lmppl.data.reader import validate_corpus
from lmppl.data.sharding import create_single_shard
from lmppl.distributed.local import LocalLauncher
from lmppl.integrations.rank_partition import PartitionedScorer
from lmppl.metrics.accumulator import MetricAccumulator
from lmppl.metrics.result import Result
from lmppl.models.base import Scorer
from lmppl.models.neural.trainer import MetricsCallback
from lmppl.models.registry import create_reference_scorer, create_scorer
from lmppl.pipeline.chunk_reducer import ChunkReducer
from lmppl.pipeline.evaluation import Evaluation, reject_unsupported_settings
from lmppl.pipeline.shard_runner import ShardRunner
from lmppl.storage.shard_cache import ShardTask

# The keys of a result and of its groups that are logged if they have a value.
LOWER_IS_BETTER = ("perplexity", "bits_per_byte", "mean_perplexity", "macro_cross_entropy", "kl_divergence")
HIGHER_IS_BETTER = ("accuracy", "choice_accuracy", "choice_accuracy_norm", "top1_agreement")
# These request rows, several models or other processes, and a Trainer logs only scalars.
UNSUPPORTED_SETTINGS = frozenset(
    (
        "per",
        "keep",
        "store_tokens",
        "entropy",
        "top_k",
        "word_boundary",
        "mix",
        "mix_weights",
        "fail_if_worse",
        "workers",
        "ray",
    )
)


class PerplexityCallback(MetricsCallback):
    """Logs `eval_perplexity` and `eval_bits_per_byte` on `data`; with a `name`, `eval_NAME_perplexity` and so on.

    The settings are those of `lmppl.evaluate`. `accuracy=True` adds `eval_accuracy`, and `group_by` adds each
    group's metrics, as `eval_GROUP_perplexity`. Each process of the run scores one partition of the windows.

    >>> Trainer(model, args, ..., callbacks=[lmppl.PerplexityCallback("valid.txt")])  # doctest: +SKIP
    """

    def __init__(self, data: DataSource, *, name: str | None = None, **settings: Any) -> None:
        super().__init__()
        parsed = Settings.parse(settings)
        for setting in sorted(parsed.model_fields_set & UNSUPPORTED_SETTINGS):
            if getattr(parsed, setting) != Settings.model_fields[setting].default:
                raise SettingError(
                    setting,
                    f"PerplexityCallback logs totals, so {setting} does not apply. Use lmppl.evaluate.",
                )
        corpus = Corpus(data, parsed.get_group(DataSettings))
        corpus.materialize()
        validate_corpus(scored := corpus.as_evaluation_corpus(parsed))
        self._corpus, self._settings = scored, settings
        self._prefix = f"eval_{name}_" if name else "eval_"
        self._logged_notes: set[str] = set()
        self._reference: Scorer | None = None  # stays loaded between evaluations

    def is_lower_better(self, key: str) -> bool:
        return key.startswith(self._prefix) and key.endswith(tuple(f"_{name}" for name in LOWER_IS_BETTER))

    def compute_metrics(self, model: Any, tokenizer: Any, rank: int, world_size: int) -> dict[str, float]:
        result = _compute_result(self._create_evaluation(model, tokenizer, rank, world_size))
        for note in result.notes if rank == 0 else ():
            if note not in self._logged_notes:
                self._logged_notes.add(note)
                logging.getLogger("lmppl").warning("%s: %s", result.model, note)
        metrics = _select_metrics(vars(result), self._prefix)
        for group in result.groups or ():
            metrics = _select_metrics(group, f"{self._prefix}{group['group']}_") | metrics
        return dict(sorted(metrics.items()))

    def _create_evaluation(self, model: Any, tokenizer: Any, rank: int, world_size: int) -> Evaluation:
        settings = Settings.parse({"tokenizer": tokenizer} | self._settings)
        scorer = create_scorer(model, settings)
        reject_unsupported_settings([(scorer, settings)])
        if settings.reference is not None and self._reference is None:
            self._reference = create_reference_scorer(settings)
        evaluation = Evaluation.from_settings(scorer, self._corpus, settings, self._reference)
        if world_size == 1:
            return evaluation
        return replace(evaluation, scorer=PartitionedScorer(scorer, rank, world_size, self.all_gather))


def _compute_result(evaluation: Evaluation) -> Result:
    """Score in this process. `run_evaluation` would instead take over the processes that torchrun started."""
    runner = ShardRunner(evaluation, partial(ChunkReducer, evaluation, is_stored=False))
    accumulator = MetricAccumulator(evaluation.settings.group_by)
    for shard in runner.iter_results([ShardTask(create_single_shard(evaluation.corpus))], LocalLauncher()):
        for stats in shard.chunks:
            accumulator.add_chunk(stats)
        accumulator.finish_shard(shard.get_metadata())
    return evaluation.build_result(accumulator)


def _select_metrics(values: Mapping[str, Any], prefix: str) -> dict[str, float]:
    names = (*LOWER_IS_BETTER, *HIGHER_IS_BETTER)
    return {prefix + name: float(values[name]) for name in names if values.get(name) is not None}
