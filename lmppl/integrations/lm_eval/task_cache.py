"""Cache the configs of lm-eval's built-in tasks. Otherwise lm-eval parses their 14,000 YAML files at each start."""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import lm_eval.tasks

from lmppl.utils.file_io import get_cache_directory, open_atomic_writer
from lmppl.utils.hashing import compute_short_hash

TASK_DIRECTORY = Path(lm_eval.tasks.__file__).parent
_INDEX_MODULE = "lm_eval.tasks._index"  # private, so nothing is cached if a release of lm-eval removes it


@contextmanager
def cache_task_configs() -> Iterator[None]:
    """In this context, lm-eval's index reads the files under `TASK_DIRECTORY` through a cache on disk."""
    index_module: Any = sys.modules.get(_INDEX_MODULE)
    if not (load_yaml := getattr(index_module, "load_yaml", None)):
        yield
        return
    cache_path = get_cache_directory() / f"lm-eval-tasks-{compute_short_hash(str(TASK_DIRECTORY))}.pickle"
    key = _compute_directory_key(TASK_DIRECTORY)
    configs = _read_configs(cache_path, key)  # pickled, so that each caller gets a copy
    stored_count = len(configs)

    def load_cached_yaml(path: Path, **options: Any) -> Any:
        if not str(path).startswith(f"{TASK_DIRECTORY}{os.sep}"):
            return load_yaml(path, **options)
        if (arguments := f"{path} {options}") not in configs:
            configs[arguments] = pickle.dumps(load_yaml(path, **options))
        return pickle.loads(configs[arguments])

    index_module.load_yaml = load_cached_yaml
    try:
        yield
    finally:
        index_module.load_yaml = load_yaml
        if len(configs) > stored_count:
            with suppress(OSError), open_atomic_writer(cache_path) as stream:
                pickle.dump((key, configs), stream)


def _compute_directory_key(directory: Path) -> str:
    """Hash the path, size and timestamps of every file. A config can include a file with any name."""
    entries = []
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = set(subdirectories) - {"__pycache__"}
        for name in names:
            with suppress(OSError):  # a broken link
                status = os.stat(path := os.path.join(parent, name))
                entries.append((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return compute_short_hash(repr(sorted(entries)))


def _read_configs(cache_path: Path, key: str) -> dict[str, bytes]:
    with suppress(Exception):  # unpickling a corrupt file raises many exception types
        stored_key, configs = pickle.loads(cache_path.read_bytes())
        if stored_key == key:
            return configs
    return {}
