"""Expand a job into evaluations, and raise every error that can be detected without loading weights."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from lmppl.config.job import Job, JobEntry, Sweep, expand_sweeps
from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import DataSettings, SettingError, Settings, get_setting_names
from lmppl.data.corpus import Corpus
from lmppl.data.reader import validate_corpus
from lmppl.errors import InputError
from lmppl.models.base import Scorer
from lmppl.models.registry import create_reference_scorer, create_scorers, expand_model_name
from lmppl.pipeline.evaluation import Evaluation, reject_unsupported_settings, resolve_settings

MAX_EVALUATIONS = 10_000


@dataclass
class _Combination:
    """One model, one corpus and one combination of settings."""

    model: JobEntry
    data: JobEntry
    settings: Settings
    model_settings: Settings  # excludes the corpus entry's settings, which do not apply to the training text


def plan_evaluations(job: Job) -> list[Evaluation]:
    """Return the evaluations of `job`, ordered by model, then corpus, then swept value."""
    try:
        combinations = list(_iter_combinations(job))
        corpora, scorers = _open_corpora(combinations), _create_scorers(combinations)
        references = _create_references(combinations, scorers)
        reject_unsupported_settings(list(zip(scorers, (each.settings for each in combinations), strict=True)))
        peers = list(dict.fromkeys(filter(None, [*scorers, *references])))
        evaluations: dict[Any, Evaluation] = {}
        for combination, corpus, scorer, reference in zip(
            combinations, corpora, scorers, references, strict=True
        ):
            evaluation = Evaluation.from_settings(
                scorer, corpus, combination.settings, reference, combination.model.name, peers
            )
            # Sweeping a setting that a model does not support yields duplicate evaluations.
            key = (
                combination.model,
                combination.data,
                evaluation.settings.get_cache_key(Settings.model_fields),
            )
            evaluations.setdefault(key, evaluation)
        return _add_reference_evaluations(list(evaluations.values()), peers)
    except SettingError as error:
        raise InputError(f"{job.locate_setting(error.name)}{error}") from None


def _add_reference_evaluations(evaluations: list[Evaluation], peers: list[Scorer]) -> list[Evaluation]:
    """Prepend an evaluation of each reference model, once per corpus and combination of settings."""
    model_specific_names = get_setting_names(SettingFlag.AT_LOAD) | {"reference", "reference_precision"}
    shared_names = Settings.model_fields.keys() - model_specific_names
    reference_evaluations: dict[Any, Evaluation] = {}
    for evaluation in evaluations:
        reference, corpus = evaluation.reference, evaluation.corpus
        key = reference, corpus, evaluation.settings.get_cache_key(shared_names)
        if reference and key not in reference_evaluations:
            settings = evaluation.settings.drop_values(model_specific_names)
            reference_evaluations[key] = Evaluation.from_settings(
                reference, corpus, settings, None, peers=peers
            )

    def is_reference_duplicate(evaluation: Evaluation) -> bool:
        """Return True if the user also listed this reference as a model."""
        return any(
            (evaluation.scorer.name, evaluation.corpus, evaluation.settings.get_cache_key(shared_names))
            == (reference.name, corpus, settings)
            and evaluation.name == reference.name
            and evaluation.scorer.identity() == reference.identity() is not None
            for reference, corpus, settings in reference_evaluations
        )

    others = [evaluation for evaluation in evaluations if not is_reference_duplicate(evaluation)]
    return [
        *reference_evaluations.values(),
        *(others if any(evaluation.reference for evaluation in others) else evaluations),
    ]


def _iter_combinations(job: Job) -> Iterator[_Combination]:
    if not job.models or not job.data:
        raise InputError("A job needs at least one model and one corpus.")
    models = []
    for entry in job.models:
        sources = expand_model_name(entry.source)
        models += [
            JobEntry(source, entry.name if len(sources) == 1 else None, entry.settings) for source in sources
        ]
    evaluation_count = 0
    for model, data in product(models, job.data):
        merged = job.settings | model.settings | data.settings
        evaluation_count += math.prod(len(value) for value in merged.values() if isinstance(value, Sweep))
        if evaluation_count > MAX_EVALUATIONS:
            raise InputError(f"The job has over {MAX_EVALUATIONS:,} evaluations. Split it.")
        for values in expand_sweeps(merged):
            settings = model_settings = resolve_settings(model.source, values, is_only_model=len(models) == 1)
            if data.settings:
                load_values = {
                    name: value
                    for name, value in settings.get_explicit_values().items()
                    if name in get_setting_names(SettingFlag.AT_LOAD)
                }
                model_settings = Settings.parse(
                    next(expand_sweeps(job.settings | model.settings)) | load_values
                )
            yield _Combination(model, data, settings, model_settings)


def _open_corpora(combinations: list[_Combination]) -> list[Corpus]:
    """Return each combination's corpus. Data is opened once, and materialized if several read it."""
    use_counts = Counter(combination.data for combination in combinations)
    sources: dict[Any, Corpus] = {}
    views: dict[Any, Corpus] = {}
    entries_by_name: dict[str, dict[JobEntry, int]] = {}
    corpora = []
    for combination in combinations:
        source = combination.data, combination.settings.get_cache_key(["subset", "split", "streaming"])
        view = source, combination.settings.get_cache_key([*DataSettings.model_fields, "keep", "group_by"])
        if source not in sources:
            sources[source] = Corpus(
                combination.data.source, combination.settings.get_group(DataSettings), combination.data.name
            )
            same_name_entries = entries_by_name.setdefault(sources[source].name, {})
            # Two corpora with the same name would share a results table.
            if index := same_name_entries.setdefault(combination.data, len(same_name_entries)):
                sources[source] = sources[source].with_name(f"{sources[source].name} ({index + 1})")
            if use_counts[combination.data] > 1:
                sources[source].materialize()
        if view not in views:
            views[view] = sources[source].as_evaluation_corpus(combination.settings)
            validate_corpus(views[view])
        corpora.append(views[view])
    return corpora


def _create_scorers(combinations: list[_Combination]) -> list[Scorer]:
    """Return each combination's scorer. Those with equal load-time settings share one, so weights load once."""
    keys = [
        (combination.model, combination.settings.get_cache_key(get_setting_names(SettingFlag.AT_LOAD)))
        for combination in combinations
    ]
    models: dict[Any, tuple[Any, Settings]] = {}
    for key, combination in zip(keys, combinations, strict=True):
        models.setdefault(key, (combination.model.source, combination.model_settings))
    scorers = dict(zip(models, create_scorers(list(models.values())), strict=True))
    return [scorers[key] for key in keys]


def _create_references(combinations: list[_Combination], scorers: list[Scorer]) -> list[Scorer | None]:
    references_by_key: dict[Any, Scorer] = {}
    references: list[Scorer | None] = []
    for combination, scorer in zip(combinations, scorers, strict=True):
        key = combination.settings.get_cache_key(
            ["reference", "reference_precision", "device", "chat_template"]
        )
        uses_reference = (
            combination.settings.reference is not None and "reference" in scorer.supported_settings
        )
        if uses_reference and key not in references_by_key:
            references_by_key[key] = create_reference_scorer(combination.settings)
        references.append(references_by_key[key] if uses_reference else None)
    return references
