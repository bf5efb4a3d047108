"""Memoization under an explicit key, for values whose inputs are not hashable."""

from collections.abc import Callable, Hashable
from typing import Any


class Memo:
    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}

    def get_or_create[T](self, key: Hashable, create: Callable[[], T]) -> T:
        if key not in self._values:
            self._values[key] = create()
        return self._values[key]
