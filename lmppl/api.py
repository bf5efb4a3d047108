"""The Python entry points. Their keyword arguments are the command line's options, with `_` for `-`."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmppl.config.filter_settings import FilterSettings
from lmppl.config.job import Job, JobEntry
from lmppl.config.setting_flags import SettingFlag
from lmppl.config.settings import DataSettings, Settings, get_setting_names
from lmppl.data.corpus import Corpus, DataSource
from lmppl.data.reader import validate_corpus
from lmppl.errors import InputError
from lmppl.metrics.result import Result
from lmppl.models.base import Scorer
from lmppl.models.registry import create_reference_scorer, create_scorer, expand_model_name
from lmppl.pipeline.evaluation import Evaluation, reject_unsupported_settings, resolve_settings
from lmppl.pipeline.evaluation_runner import run_evaluation
from lmppl.pipeline.evaluation_store import EvaluationStore
from lmppl.pipeline.job_runner import run_job
from lmppl.reporting.result_list import ResultList
from lmppl.utils.output_paths import check_output, to_local_path

if TYPE_CHECKING:
    from lmppl.filtering.runner import FilterResult

PathLike = str | os.PathLike[str]


def load(model: Any, **settings: Any) -> Scorer:
    """Load a model once, to evaluate it many times. The settings become the defaults of those evaluations.

    `model` is a name as on the command line, or a loaded model, which is never copied or changed.

    >>> scorer = lmppl.load("openai-community/gpt2", device="cpu")  # doctest: +SKIP
    >>> scorer = lmppl.load(model, tokenizer=tokenizer)  # doctest: +SKIP
    """
    parsed = Settings.parse(settings)
    scorer = _create_validated_scorer(model, parsed)
    if parsed.ray and scorer.uses_gpu:  # the workers load it, and this machine may have no GPU
        return scorer
    with scorer.open_session(parsed, None):
        return scorer


def evaluate(
    model: Any, data: DataSource, *, output: PathLike | None = None, progress: bool = False, **settings: Any
) -> Result:
    """Score one corpus with one model: a name, a loaded model, or a scorer from `load`.

    `data` is an iterable of strings or records, or a dataset. A `str` or `Path` names files or a Hub dataset;
    it is never scored as text. With `per="document"`, `"word"` or `"token"`, the result has `rows`.

    >>> lmppl.evaluate("openai-community/gpt2", "wiki.test.raw", stride=512).perplexity  # doctest: +SKIP
    """
    parsed = resolve_settings(model, settings)
    if parsed.has_mixture:
        raise InputError("A mixture needs several models. Pass them to lmppl.compare.")
    if parsed.fail_if_worse:
        raise InputError("fail_if_worse needs several models. Pass them to lmppl.compare.")
    validate_corpus(corpus := Corpus(data, parsed.get_group(DataSettings)).as_evaluation_corpus(parsed))
    scorer = _create_validated_scorer(model, parsed)
    reference = None if parsed.reference is None else create_reference_scorer(parsed)
    evaluation = Evaluation.from_settings(scorer, corpus, parsed, reference)
    with ExitStack() as stack:
        for created, argument in ((scorer, model), (reference, parsed.reference)):
            if created and not isinstance(argument, Scorer):
                stack.callback(created.release)
        store = (
            None
            if output is None
            else stack.enter_context(EvaluationStore(Path(output), [evaluation]).acquire_lock())
        )
        result = run_evaluation(evaluation, store, progress)
        if store:
            store.write_summary()
        return result


def compare(
    models: Sequence[Any] | Mapping[str, Any],
    data: DataSource,
    *,
    output: PathLike | None = None,
    progress: bool = False,
    **settings: Any,
) -> ResultList:
    """Score one corpus with several models. Each later result has its `comparison` with the first.

    A mapping gives each model its name.

    >>> lmppl.compare(["openai-community/gpt2", "ngram:3"], "test.txt", train="train.txt")  # doctest: +SKIP
    """
    job = Job(
        _create_model_entries(models), [JobEntry(data)], settings, None if output is None else Path(output)
    )
    return ResultList(run_job(job, progress=progress))


def run(job: PathLike | Mapping[str, Any], *, progress: bool = False, **overrides: Any) -> ResultList:
    """Run a job file, or a mapping of the same shape. Keyword arguments override its keys.

    >>> lmppl.run("job.yaml", stride=[256, 512])  # doctest: +SKIP
    """
    from lmppl.config.job_file import read_job

    return ResultList(run_job(read_job(job, overrides), progress=progress))


def filter(
    model: Any, data: DataSource, output: PathLike, *, progress: bool = False, **settings: Any
) -> "FilterResult":
    """Write the records of files back with their scores: all, or those that the settings keep.

    `model` may be a list of two, which rank the records by their difference.

    >>> lmppl.filter("5gram.arpa", "crawl/", "clean", lowest=0.3).kept  # doctest: +SKIP
    """
    return filter_corpus(model, data, output, settings, progress, may_fork=False)


def filter_corpus(
    model: Any, data: DataSource, output: PathLike, settings: dict[str, Any], progress: bool, may_fork: bool
) -> "FilterResult":
    """Implement `filter`. Only the command line sets `may_fork`, because it owns its process."""
    from lmppl.filtering.destination import FilterDestination
    from lmppl.filtering.runner import run_filter

    filter_settings = FilterSettings.parse(
        {name: settings.pop(name) for name in settings.keys() & FilterSettings.model_fields}
    )
    job = Job(
        _create_model_entries(model),
        [JobEntry(data)],
        {name: value for name, value in settings.items() if value is not None},
    )
    return run_filter(job, filter_settings, FilterDestination(output), progress, may_fork)


def train(
    model: str, data: DataSource, output: PathLike, *, overwrite: bool = False, **settings: Any
) -> Scorer:
    """Fit an n-gram or topic model on `data`, and save it to a file that can then be named as a model.

    >>> lmppl.train("ngram:5", "train.txt", "5gram.arpa.gz")  # doctest: +SKIP
    """
    from lmppl.models.ngram.serialization import is_saved_model

    path = to_local_path(output)
    if not model.startswith(("ngram:", "lda:")):
        raise InputError(f"{model} can't be trained. Name ngram:N or lda:K.")
    if not path.parent.is_dir():
        raise InputError(f"Can't write {path}. Name a file in a directory that exists.")
    parsed = Settings.parse({**settings, "train": data})
    if path.exists():
        inputs = [file.location for file in Corpus.from_training_settings(parsed).files]
        inputs += [getattr(parsed, name) for name in get_setting_names(SettingFlag.MAY_BE_PATH)]
        check_output(
            path,
            [source for source in inputs if isinstance(source, str | os.PathLike)],
            is_saved_model,
            overwrite,
        )
    scorer = _create_validated_scorer(model, parsed)
    scorer.identity()  # of the training text as it is read now
    for note in scorer.save(path):
        logging.getLogger("lmppl").warning("%s: %s", scorer.name, note)
    return scorer


def write_report(
    folders: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    overwrite: bool = False,
    fail_if_worse: bool = False,
) -> None:
    """Write stored results as an `.html` page, or their summary as `.md` or `.csv`."""
    from lmppl.reporting import report_file

    directories = [folders] if isinstance(folders, str | os.PathLike) else folders
    report_file.write_report(list(map(Path, directories)), to_local_path(output), overwrite)
    if fail_if_worse:
        report_file.check_stored_regressions(list(map(Path, directories)))


def _create_model_entries(models: Any) -> list[JobEntry]:
    if isinstance(models, Mapping):
        return [JobEntry(model, str(name)) for name, model in models.items()]
    return [JobEntry(model) for model in (models if isinstance(models, list | tuple) else [models])]


def _create_validated_scorer(model: Any, settings: Settings) -> Scorer:
    scorer = create_scorer(_get_single_model(model), settings)
    reject_unsupported_settings([(scorer, settings)])
    return scorer


def _get_single_model(model: Any) -> Any:
    if isinstance(model, list) or len(models := expand_model_name(model)) > 1:
        raise InputError("That is several models. Pass them to lmppl.compare.")
    return models[0]
