"""Describe the best topic count of a sweep."""

from collections.abc import Sequence

from lmppl.metrics.result import Result

# Signature fields that vary within one sweep.
_SWEPT_FIELDS = {"model", "topics", "weights"}


def describe_best_topic_count(results: Sequence[Result]) -> str | None:
    """Describe the best topic count of each sweep in `results`, which share a corpus and a measure.

    Only the completion estimator can select it: fold-in favors more topics, and the bound fewer.
    """
    sweeps: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        if result.measure == "completion" and "topics" in result.resolved:
            settings = tuple(
                f"{name}={value}" for name, value in result.resolved.items() if name not in _SWEPT_FIELDS
            )
            sweeps.setdefault(settings, []).append(result)
    sweeps = {
        settings: sweep for settings, sweep in sweeps.items() if len(set(map(_get_topic_count, sweep))) > 1
    }
    sentences = []
    for settings, sweep in sweeps.items():
        distinguishing = [setting for setting in settings if any(setting not in other for other in sweeps)]
        label_settings = [
            setting for setting in distinguishing if not setting.startswith(("tokenizer=", "train="))
        ] or distinguishing
        sentences.append(
            _describe_sweep(sweep, f" with {' '.join(label_settings)}" if label_settings else "")
        )
    return " ".join(sentences) or None


def _describe_sweep(sweep: list[Result], label: str) -> str:
    best = min(sweep, key=lambda result: (-result.log_likelihood, _get_topic_count(result)))
    best_count, topic_counts = _get_topic_count(best), sorted(map(_get_topic_count, sweep))
    sentence = f"Best number of topics{label}: {best_count}"
    if best_count == topic_counts[-1] or best_count == topic_counts[0] > 1:
        sentence += (
            f", at the boundary of the sweep, so try {'more' if best_count == topic_counts[-1] else 'fewer'}"
        )
    intervals = (
        (_get_topic_count(result), result.sample.compute_difference_interval(best.sample, "tokens"))
        for result in sweep
    )
    if tied_counts := sorted(
        {other for other, interval in intervals if other != best_count and interval and interval[0] <= 0}
    ):
        sentence += f"; its difference from {', '.join(map(str, tied_counts))} is not significant"
    return f"{sentence}."


def _get_topic_count(result: Result) -> int:
    return result.resolved["topics"]
