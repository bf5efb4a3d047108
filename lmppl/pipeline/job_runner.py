"""Run the evaluations of a job, one model at a time."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Any

from lmppl.config.job import Job
from lmppl.errors import InputError, LmpplError, ModelError, summarize_error
from lmppl.metrics.comparison import add_comparisons
from lmppl.metrics.regression_gate import check_regressions
from lmppl.metrics.result import Result
from lmppl.models.base import Scorer
from lmppl.pipeline.evaluation import Evaluation
from lmppl.pipeline.evaluation_runner import RowSink, run_evaluation
from lmppl.pipeline.evaluation_store import EvaluationStore
from lmppl.pipeline.mixtures import MixtureCoordinator
from lmppl.pipeline.planner import plan_evaluations


class JobError(LmpplError):
    """Some models failed. `results` holds those of the others."""

    def __init__(self, failures: dict[str, Exception], results: list[Result]) -> None:
        super().__init__(
            "\n".join(f"{name} failed: {summarize_error(error)}" for name, error in failures.items())
        )
        self.failures, self.results = failures, results


def run_job(job: Job, *, progress: bool = False, rows: RowSink | None = None) -> list[Result]:
    """Run all evaluations. Rows that `per` requests are streamed to `rows`, or else stored in each result."""
    evaluations = plan_evaluations(job)
    has_gate = any(evaluation.settings.fail_if_worse for evaluation in evaluations)
    if has_gate and len(evaluations) < 2:
        raise InputError(
            "--fail-if-worse needs a baseline. Name it as the first model, "
            "or compare stored results with `lmppl report OLD NEW --fail-if-worse`."
        )
    with ExitStack() as stack:
        coordinator = stack.enter_context(closing(MixtureCoordinator(evaluations)))
        evaluations += coordinator.mixtures
        store = (
            stack.enter_context(EvaluationStore(job.output, evaluations).acquire_lock())
            if job.output
            else None
        )
        for reference in {evaluation.reference for evaluation in evaluations}:
            stack.enter_context(reference.as_reference() if reference else nullcontext())

        def run_in_job(evaluation: Evaluation) -> Result:
            is_new = store is not None and evaluation not in store.finished
            log_probs_path = coordinator.prepare_member(evaluation, store, progress)
            result = run_evaluation(evaluation, store, progress, rows, log_probs_path)
            coordinator.record_result(evaluation, result)
            if store and is_new:
                store.write_summary()
            return result

        caller_models = [
            *(entry.source for entry in job.models),
            *(e.settings.reference for e in evaluations),
        ]
        results_by_evaluation, failures = _run_by_model(evaluations, run_in_job, caller_models)
        finished = [evaluation for evaluation in evaluations if evaluation in results_by_evaluation]
        results = add_comparisons([results_by_evaluation[evaluation] for evaluation in finished])
        if store:
            store.write_summary(dict(zip(finished, results, strict=True)))
    if not failures:
        if has_gate:
            check_regressions(results)
        return results
    first_error = next(iter(failures.values()))
    if not results and len(failures) == 1:
        raise first_error
    raise JobError(failures, results) from first_error


def _run_by_model(
    evaluations: Sequence[Evaluation], run_in_job: Callable[[Evaluation], Result], caller_models: list[Any]
) -> tuple[dict[Evaluation, Result], dict[str, Exception]]:
    """Return the results and each model's error. Release a model before the next loads, unless the caller owns it."""
    pending: dict[Scorer, list[Evaluation]] = {}
    for evaluation in evaluations:
        pending.setdefault(evaluation.scorer, []).append(evaluation)
    results_by_evaluation: dict[Evaluation, Result] = {}
    failures: dict[str, Exception] = {}
    while pending:
        scorer = next(iter(pending))
        model_evaluations = pending.pop(scorer)
        try:
            for evaluation in model_evaluations:
                results_by_evaluation[evaluation] = run_in_job(evaluation)
        except Exception as error:
            if not _is_model_specific(error):
                raise
            failures[evaluation.name] = error
        retained = [*caller_models, *(e.reference for remaining in pending.values() for e in remaining)]
        for model in {scorer, *(e.reference for e in model_evaluations if e.reference)}:
            if not any(model is other for other in retained):
                model.release()
    return results_by_evaluation, failures


def _is_model_specific(error: Exception) -> bool:
    """Return False for errors that every model would hit: invalid data, a full disk or a closed pipe."""
    return isinstance(error, ModelError) or not isinstance(error, InputError | OSError)
