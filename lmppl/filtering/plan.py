"""Plan a run of `lmppl filter`, and raise every error that can be detected before scoring."""

import math
import os
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any

from lmppl.config.filter_settings import UNSUPPORTED_FILTER_SETTINGS, FilterSettings
from lmppl.config.job import Job, JobEntry
from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import CONTEXT_SETTINGS, SettingError, Settings, format_flag, get_setting_names
from lmppl.data.corpus import Corpus
from lmppl.data.documents import TokenIds
from lmppl.data.formats.detection import detect_format
from lmppl.data.formats.registry import FORMAT_HANDLERS, WRITABLE_FORMATS
from lmppl.data.reader import CorpusReader
from lmppl.data.sources.filesystem import HTTP_PREFIXES, DataFile
from lmppl.data.sources.hf_datasets import is_hub_dataset, is_saved_dataset
from lmppl.errors import InputError
from lmppl.filtering.ranking import RankMetric
from lmppl.filtering.saved_datasets import SavedDataset
from lmppl.filtering.selection import has_selection
from lmppl.filtering.writer import AddedField, check_first_record, get_field_types
from lmppl.pipeline.evaluation import Evaluation
from lmppl.pipeline.planner import plan_evaluations


@dataclass(frozen=True)
class FilterPlan:
    evaluations: list[Evaluation]  # the first gives the added scores; a second, the other term of `metric`
    metric: RankMetric
    added_fields: list[AddedField]
    input_locations: list[str]  # of all files that the run depends on, which it never replaces or removes
    saved_dataset: SavedDataset | None
    may_drop_records: bool
    limit: int | None  # as requested; that of `corpus` also covers the rest of a packed record

    @property
    def corpus(self) -> Corpus:
        return self.evaluations[0].corpus

    def get_output_name(self, file: DataFile) -> str:
        return (self.saved_dataset.output_prefix if self.saved_dataset else "") + file.relative_path

    def list_output_names(self) -> list[str]:
        """Return the name of every file that the run may write."""
        names = list(map(self.get_output_name, self.corpus.files))
        if self.saved_dataset:
            names += self.saved_dataset.create_metadata_files([], get_field_types(self.added_fields))
        return names


def plan_filter(job: Job, settings: FilterSettings) -> FilterPlan:
    if unsupported := sorted(job.settings.keys() & UNSUPPORTED_FILTER_SETTINGS):
        raise SettingError(
            unsupported[0], f"{format_flag(unsupported[0])} does not apply to filtering. Drop it."
        )
    source, saved_dataset = job.data[0].source, None
    if isinstance(source, str | os.PathLike) and is_saved_dataset(name := os.fspath(source)):
        saved_dataset = SavedDataset.read(name, job.settings.get("split"))
        job = replace(job, data=[JobEntry(saved_dataset.paths, name)])
    evaluations = plan_evaluations(job)
    metric = _choose_metric(evaluations, settings)
    _check_filterable(evaluations, settings)
    corpus, added_fields = evaluations[0].corpus, _list_added_fields(metric, settings)
    check_first_record(corpus.files[0], corpus.settings, added_fields)
    input_locations = [*(file.location or "" for file in corpus.files), *_list_model_inputs(job, evaluations)]
    if limit := corpus.settings.limit:
        evaluations = _apply_limit(evaluations, limit)
    if metric == "ifd":
        evaluations.append(_remove_context(evaluations[0]))
    if metric != "bits_per_byte_difference":
        evaluations = [
            replace(each, protocol=replace(each.protocol, measures_text=False)) for each in evaluations
        ]
    may_drop_records = has_selection(settings) or bool(limit) or corpus.settings.skip_bad
    return FilterPlan(
        evaluations, metric, added_fields, input_locations, saved_dataset, may_drop_records, limit
    )


def _choose_metric(evaluations: Sequence[Evaluation], settings: FilterSettings) -> RankMetric:
    if (settings.min_perplexity or 0) > (settings.max_perplexity or math.inf):
        raise InputError("--min-perplexity is above --max-perplexity, so nothing would be kept. Swap them.")
    if len(evaluations) > 2:
        raise InputError("Filter with one model, or with two to rank by their difference.")
    if len(evaluations) == 2:
        if settings.min_perplexity or settings.max_perplexity:
            raise InputError("--min-perplexity and --max-perplexity need a single model. Use --lowest.")
        if settings.rank_by:
            raise SettingError("rank_by", f"--rank-by {settings.rank_by} needs a single model. Drop one.")
        return "bits_per_byte_difference"
    if settings.rank_by == "ifd" and not evaluations[0].corpus.settings.has_context:
        raise SettingError(
            "rank_by",
            "--rank-by ifd compares the loss with and without a context. Add --context-column or --context-template.",
        )
    return settings.rank_by or "perplexity"


def _list_added_fields(metric: RankMetric, settings: FilterSettings) -> list[AddedField]:
    fields = [
        ("perplexity", "perplexity", float),
        ("log_likelihood", "log_likelihood", float),
        ("tokens", "tokens", int),
    ]
    if metric != "perplexity":
        fields.append((metric, "rank", float))
    if settings.buckets:
        fields.append(("bucket", "bucket", int))
    return [AddedField(settings.prefix + name, column, value_type) for name, column, value_type in fields]


def _check_filterable(evaluations: Sequence[Evaluation], settings: FilterSettings) -> None:
    first, corpus = evaluations[0], evaluations[0].corpus
    if not corpus.files or not corpus.is_rereadable:
        raise InputError(
            f"Filtering copies records from files, and {corpus.name} is not a file. Name files, a directory or a "
            "URL; for a Hub dataset, hf://datasets/OWNER/NAME."
        )
    if not first.protocol.has_independent_records(corpus.settings.model_copy(update={"limit": None})):
        raise InputError(f"--protocol {first.protocol.name} joins the records, so none has a score. Drop it.")
    formats = {detect_format(file.name, corpus.settings) for file in corpus.files}
    if unwritable := formats - set(WRITABLE_FORMATS):
        raise InputError(
            f"Can't write {min(unwritable)} files. Use `lmppl score --per document` for their scores."
        )
    for name in sorted(name for name in formats if not FORMAT_HANDLERS[name].adds_fields):
        label = "Plain text" if name == "text" else f"A {name.upper()} file"
        if settings.buckets:
            raise SettingError(
                "buckets",
                f"{label} has no fields to add `bucket` to. Run once for each bucket, as with --quantiles 0,0.33.",
            )
        if not (has_selection(settings) or corpus.settings.limit):  # a trial run needs only the percentiles
            raise InputError(
                f"{label} has no fields to add scores to. Choose what to keep, as with --lowest."
            )
    if "text" in formats and evaluations[-1].splits_by_line != first.splits_by_line:
        raise InputError(
            f"Models {first.name!r} and {evaluations[-1].name!r} split {corpus.name!r} into different documents. "
            "Pass --lines, or use models of the same type."
        )


def _list_model_inputs(job: Job, evaluations: Sequence[Evaluation]) -> list[str]:
    """Return every name that may be a file that a model is loaded from or fitted on."""
    values: list[Any] = [entry.source for entry in job.models]
    for evaluation in evaluations:
        values += [getattr(evaluation.settings, name) for name in get_setting_names(SettingFlag.MAY_BE_PATH)]
        values += [evaluation.scorer.name, *_list_training_files(evaluation.settings)]
    names = (os.fspath(value) for value in values if isinstance(value, str | os.PathLike))
    return [name for name in names if not name.startswith(HTTP_PREFIXES)]


def _list_training_files(settings: Settings) -> list[str | None]:
    train = settings.train
    if isinstance(train, os.PathLike | list | tuple) or (
        isinstance(train, str) and not is_hub_dataset(train)
    ):
        with suppress(InputError):  # the files of a model that is already fitted may have been removed
            return [file.location for file in Corpus.from_training_settings(settings).files]
    return []


def _apply_limit(evaluations: Sequence[Evaluation], limit: int) -> list[Evaluation]:
    """Keep only the files that `limit` reaches, so that a trial run neither hashes nor writes the others."""
    corpus = evaluations[0].corpus
    reader = CorpusReader(corpus.with_settings(corpus.settings.model_copy(update={"limit": None})))
    documents = evaluations[0].protocol.iter_documents(reader)
    (last,) = deque(islice(documents, limit), 1)
    if isinstance(last.text, TokenIds):  # a packed record has several documents, and its score needs all
        limit += sum(
            1 for _ in takewhile(lambda each: (each.file, each.index) == (last.file, last.index), documents)
        )
    file_count = [file.name for file in corpus.files].index(last.file or "") + 1
    return [replace(each, corpus=each.corpus.with_limit(limit, file_count)) for each in evaluations]


def _remove_context(evaluation: Evaluation) -> Evaluation:
    """Return an evaluation of the same texts without their contexts."""
    if next(CorpusReader(evaluation.corpus).iter_documents()).messages is not None:
        raise SettingError(
            "rank_by",
            "--rank-by ifd can't remove the context from a conversation. Give the prompt and the response as "
            "text fields.",
        )
    no_context = dict.fromkeys(CONTEXT_SETTINGS)
    settings = evaluation.settings.model_copy(update=no_context | {"limit": evaluation.corpus.settings.limit})
    corpus = evaluation.corpus.as_evaluation_corpus(settings)
    # The default column excludes the context's fields, so it may be another one without the context.
    if (column := _resolve_column(evaluation.corpus)) != _resolve_column(corpus):
        settings = settings.model_copy(update={"column": column})
        corpus = corpus.as_evaluation_corpus(settings)
    return Evaluation.from_settings(evaluation.scorer, corpus, settings, None, evaluation.name)


def _resolve_column(corpus: Corpus) -> str | None:
    reader = CorpusReader(corpus)
    next(reader.iter_documents())
    return next(iter(reader.read_stats.fields), None)
