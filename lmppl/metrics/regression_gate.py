"""Implement `fail_if_worse`: raise an error if a later model is worse than its baseline, or can't be compared."""

from collections.abc import Sequence

from lmppl.errors import IncomparableError, RegressionError
from lmppl.metrics.comparison import (
    find_choice_baseline,
    find_incomparability_reason,
    find_loss_baseline,
    is_window_sweep,
    iter_with_previous_results,
)
from lmppl.metrics.result import Result
from lmppl.metrics.tables import Row


def check_regressions(results: list[Result]) -> None:
    """Raise RegressionError for a `worse` verdict, or else IncomparableError for a result without a verdict.

    `results` come from `add_comparisons`. With choices, the accuracies decide instead of the loss.
    """
    regressions: list[str] = []
    incomparable: list[str] = []
    unpaired = {id(result): result for result in results}
    for previous_results, result in iter_with_previous_results(results):
        has_choices = result.choice_accuracy is not None
        base = (find_choice_baseline if has_choices else find_loss_baseline)(previous_results, result)
        if base is None or is_window_sweep(base, result):
            continue
        unpaired.pop(id(base), None)
        unpaired.pop(id(result))
        comparisons = (
            [result.choice_comparison, result.choice_norm_comparison] if has_choices else [result.comparison]
        )
        for comparison in filter(None, comparisons):
            if comparison["verdict"] == "worse":
                regressions.append(_describe_regression(result, comparison))
            elif comparison["verdict"] == "incomparable":
                incomparable.append(_describe_incomparability(result, base, comparison["reason"]))
            elif comparison["verdict"] == "unresolved" and comparison["interval"] is None:
                incomparable.append(_describe_missing_interval(result, comparison))
    incomparable += _describe_unpaired_results(list(unpaired.values()))
    if messages := list(dict.fromkeys(regressions + incomparable)):
        raise (RegressionError if regressions else IncomparableError)("\n".join(messages), results)


def _describe_regression(result: Result, comparison: Row) -> str:
    interval = " ({:+.4f} to {:+.4f})".format(*comparison["interval"]) if comparison["interval"] else ""
    return (
        f"{result.model} is worse than {comparison['with']} on {result.data}: "
        f"its {comparison['unit']} differs by {comparison['difference']:+.4f}{interval}."
    )


def _describe_missing_interval(result: Result, comparison: Row) -> str:
    is_infinite = comparison["difference"] is None
    return f"--fail-if-worse can't detect a regression of {result.model} on {result.data} " + (
        "while both losses are infinite. Use models that give no token probability zero."
        if is_infinite
        else "without an interval. Score at least 20 documents or 20 kB of text."
    )


def _describe_incomparability(result: Result, base: Result, reason: str | None) -> str:
    return (
        f"{result.model} can't be compared with {base.model} on {result.data}: {reason}. "
        "Score both with the same data and settings."
    )


def _describe_unpaired_results(results: Sequence[Result]) -> list[str]:
    """Return one message for each corpus of `results`, none of which has a baseline or is one."""
    messages = {}
    for previous_results, result in iter_with_previous_results(results):
        if previous_results and (reason := find_incomparability_reason(previous_results[0], result)):
            messages[result.data] = _describe_incomparability(result, previous_results[0], reason)
        else:
            messages[result.data] = (
                f"--fail-if-worse has no baseline for {result.model} on {result.data}. "
                "Score another model on the same text, with the same settings."
            )
    return list(messages.values())
