"""The description of a job, before any model or corpus is opened."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any


class Sweep(list[Any]):
    """Several values of one setting, each of which gets an evaluation."""


@dataclass(eq=False)
class JobEntry:
    """A model or a corpus, with settings that override the job's."""

    source: Any
    name: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Job:
    models: list[JobEntry]
    data: list[JobEntry]
    settings: dict[str, Any]
    output: Path | None = None
    # Maps a setting's name to an error prefix such as "job.yaml, line 3: ".
    locate_setting: Callable[[str], str] = lambda setting: ""


def expand_sweeps(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the settings for each combination of swept values."""
    choices = (value if isinstance(value, Sweep) else [value] for value in settings.values())
    return (dict(zip(settings, values, strict=True)) for values in product(*choices))
