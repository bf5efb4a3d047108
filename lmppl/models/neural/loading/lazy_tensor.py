"""A tensor of a state dict that is read on demand."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class LazyTensor:
    """transformers indexes each entry of a state dict to read it, so only a few are in memory at once."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read()[index]
