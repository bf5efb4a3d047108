"""Choose the launcher from the settings and from whether torchrun started this process."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lmppl.config.settings import SettingError, Settings
from lmppl.distributed import torchrun
from lmppl.distributed.base import Launcher
from lmppl.distributed.local import LocalLauncher
from lmppl.models.base import Scorer
from lmppl.utils import host

MIN_FORKED_BYTES = 8 << 20  # a smaller corpus does not amortize starting the workers


def count_default_workers(scorers: Sequence[Scorer], corpus_bytes: int) -> int:
    """Return the number of workers for a caller that may fork without `--workers`.

    On short records a baseline is limited by the GIL, and forked workers share its memory. A neural model already
    uses every core.
    """
    is_forkable = sys.platform == "linux" and all(scorer.is_fork_safe for scorer in scorers)
    return host.THREAD_COUNT if is_forkable and corpus_bytes >= MIN_FORKED_BYTES else 1


@contextmanager
def choose_launcher(settings: Settings, default_worker_count: int = 1) -> Iterator[Launcher]:
    if torchrun_launcher := torchrun.active_launcher.get(None):
        if settings.workers or settings.ray:
            raise SettingError("workers", "torchrun starts the workers. Drop --workers and --ray.")
        yield torchrun_launcher
    elif settings.ray:
        from lmppl.utils.ray_cluster import connect_to_cluster  # first, as it reports that Ray is missing

        with connect_to_cluster(settings.ray):
            from lmppl.distributed.ray import RayLauncher

            yield RayLauncher(settings.workers)
    elif (worker_count := settings.workers or default_worker_count) > 1:
        from lmppl.distributed.process_pool import ProcessPoolLauncher

        yield ProcessPoolLauncher(worker_count)
    else:
        yield LocalLauncher()
