"""Show a progress bar on stderr, updated after each batch or after each shard that a worker finishes."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lmppl.models.base import TokenScores
from lmppl.reporting.escaping import escape_control_characters
from lmppl.windowing.chunks import Chunk

REFRESH_SECONDS = 0.5


class ProgressBar:
    def __init__(self, progress: Any, name: str) -> None:
        self._progress, self._token_count = progress, 0
        self._task = progress.add_task(escape_control_characters(name)[-26:], total=None, status="loading")
        self._next_refresh_time = 0.0

    def show_status(self, status: str, fraction: float | None = None) -> None:
        """Update the bar. `fraction` is the finished part of the corpus, if it is known."""
        self._progress.update(
            self._task, status=status, total=None if fraction is None else 1, completed=fraction
        )
        if time.monotonic() >= self._next_refresh_time:
            self._progress.refresh()
            self._next_refresh_time = time.monotonic() + REFRESH_SECONDS

    def track_batches(self, chunk: Chunk, batches: Iterable[TokenScores]) -> Iterator[TokenScores]:
        initial_token_count, span = self._token_count, chunk.progress_range
        for scores in batches:
            self._token_count += len(scores)
            fraction = (self._token_count - initial_token_count) / max(1, len(chunk.target_indices))
            self.show_status(
                f"{self._token_count:,} tokens", span and span[0] + (span[1] - span[0]) * fraction
            )
            yield scores


@contextmanager
def open_progress_bar(name: str, is_enabled: bool) -> Iterator[ProgressBar | None]:
    if not is_enabled:
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(24),
        TaskProgressColumn(),
        TextColumn("{task.fields[status]}"),
        TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    # Without Rich's refresh thread, the process can fork its workers.
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=False, auto_refresh=False
    ) as bar:
        yield ProgressBar(bar, name)
