"""Group results, and label each with the settings that distinguish it."""

from collections.abc import Callable, Sequence
from typing import Any

from lmppl.metrics.result import Result


def group_results(results: Sequence[Result], key: Callable[[Result], Any]) -> dict[Any, list[Result]]:
    groups: dict[Any, list[Result]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return groups


def find_swept_settings(results: Sequence[Result]) -> list[str]:
    """Return the settings that distinguish `results`, omitting derived ones such as a default stride."""
    swept: list[str] = []

    def count_distinct(names: list[str]) -> int:
        return len({tuple(str(result.resolved.get(name)) for name in names) for result in results})

    for name in dict.fromkeys(name for result in results for name in result.resolved):
        if name != "data" and count_distinct([*swept, name]) > count_distinct(swept):
            swept.append(name)
    return swept


def build_labels(results: Sequence[Result]) -> list[str]:
    """Label each result with its model and the settings that distinguish that model's results on one corpus."""
    swept_settings = {
        key: find_swept_settings(matching_results)
        for key, matching_results in group_results(results, lambda r: (r.model, r.data)).items()
    }
    return [
        " ".join(
            [r.model, *(f"{name}={r.resolved.get(name, 'no')}" for name in swept_settings[r.model, r.data])]
        )
        for r in results
    ]
