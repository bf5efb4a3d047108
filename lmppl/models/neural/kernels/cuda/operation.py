"""The contract between a Triton kernel and the autotuner."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Config = tuple[int, ...]  # block sizes and launch options, in the order that the operation defines


@dataclass(frozen=True)
class Operation(ABC):
    """A computation at one shape, apart from the number of tokens. Its fields are the key of its cached choice."""

    device: torch.device = field(repr=False)  # the cache has the name of the GPU instead
    dtype: torch.dtype  # of its 16-bit operands

    @property
    def tolerance(self) -> float:
        """The largest error of a valid output, relative to its norm."""
        return 2 * torch.finfo(self.dtype).eps

    @property
    @abstractmethod
    def tuning_tokens(self) -> int:
        """A token count at which the kernel's run time dominates its launch overhead."""

    @abstractmethod
    def get_configs(self) -> list[Config]:
        """Return a few candidates, at least one of which fits in 99 kB of shared memory."""

    @abstractmethod
    def create_inputs(self, token_count: int) -> tuple[Any, ...]:
        """Return random arguments for `run_torch` and `run_triton`."""

    @abstractmethod
    def run_torch(self, *inputs: Any) -> Any: ...

    @abstractmethod
    def run_triton(self, config: Config, *inputs: Any) -> Any: ...

    def create_random(self, *shapes: tuple[int, ...], dtype: torch.dtype | None = None) -> list[Tensor]:
        """Return normally distributed tensors of these shapes, without advancing the caller's random generator."""
        generator = create_generator(self.device, seed=len(shapes) + sum(map(sum, shapes)))
        return [
            torch.randn(shape, generator=generator, device=self.device, dtype=dtype or self.dtype)
            for shape in shapes
        ]


def create_generator(device: torch.device, seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)
