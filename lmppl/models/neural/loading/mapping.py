"""Memory-map each tensor of a checkpoint separately. Mapping takes negligible time.

transformers maps the whole file once, and its pages stay resident until the last weight is freed. A weight that has
been upcast or prepacked could then not release its memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import transformers

from lmppl.utils.host import has_unlimited_address_space


@contextmanager
def map_tensors_separately(enabled: bool) -> Iterator[None]:
    """Patch transformers' `safe_open` if `enabled`. The caller must hold the loading lock."""
    modeling_utils: Any = transformers.modeling_utils
    safe_open = getattr(modeling_utils, "safe_open", None)
    if not (enabled and safe_open and has_unlimited_address_space()):
        yield
        return
    modeling_utils.safe_open = lambda *args, **kwargs: _ReopeningFile(partial(safe_open, *args, **kwargs))
    try:
        yield
    finally:
        modeling_utils.safe_open = safe_open


class _ReopeningFile:
    """A safetensors file that is opened again for each tensor."""

    def __init__(self, open_file: Callable[[], Any]) -> None:
        self._open_file, self._file = open_file, open_file()

    def get_slice(self, name: str) -> Any:
        return _LazySlice(self._file.get_slice(name), lambda: self._open_file().get_slice(name))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> Any:
        return self._file.__enter__()

    def __exit__(self, *exc_info: object) -> None:
        self._file.__exit__(*exc_info)


class _LazySlice:
    """A tensor that is mapped only when it is read, so that only the tensor references the mapping."""

    def __init__(self, metadata: Any, open_slice: Callable[[], Any]) -> None:
        self._metadata, self._open_slice = metadata, open_slice

    def __getitem__(self, index: Any) -> Any:
        return self._open_slice()[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._metadata, name)
