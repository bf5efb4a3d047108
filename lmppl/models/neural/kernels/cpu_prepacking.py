"""Weights prepacked into a CPU backend's blocked layout, which saves reordering them for each batch."""

from abc import ABC, abstractmethod
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from lmppl.models.neural import compat
from lmppl.models.neural.engine.devices import has_bfloat16, is_x86
from lmppl.models.neural.kernels.cpu_matmul import (
    ACTIVATIONS,
    CPU,
    ONEDNN,
    create_random_operands,
    is_onednn_preferred,
)
from lmppl.utils.host import has_unlimited_address_space

# The row count to prepack for. With more, MKL partitions the rows among threads, and a short batch uses only one.
MKL_PREPACK_BATCH_SIZE = 512
# (row_count, in_features, out_features). Like a real weight, it exceeds a core's cache.
AUTOTUNE_SHAPE = (256, 1024, 2048)
VALIDATED_COLUMN_COUNT = 5  # per weight; they must round-trip through the prepacked layout


class PrepackedWeight(ABC):
    # Allocating memory for all weights takes this multiple of the default workload threshold to amortize.
    setup_cost: ClassVar[int] = 3

    def __init__(self, weight: Tensor) -> None:
        """Prepack `weight` [out_features, in_features]. Validate the result now, since the caller may free it."""
        self.shape, self.dtype = weight.shape, weight.dtype
        self.values = self._prepack(weight.contiguous())
        column_indices = torch.linspace(0, self.shape[1] - 1, VALIDATED_COLUMN_COUNT).long()
        if not torch.allclose(
            self._extract_columns(column_indices), weight[:, column_indices], rtol=0, atol=1e-30
        ):
            raise ValueError("a prepacked weight differs from the original")

    @abstractmethod
    def _prepack(self, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def apply_linear(self, x: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
        """Compute `activation(x @ weight.T + bias)`."""

    def to_dense(self) -> Tensor:
        return self._extract_columns(torch.arange(self.shape[1]))

    def _extract_columns(self, column_indices: Tensor) -> Tensor:
        """Recover columns exactly by multiplying with one-hot rows."""
        return self.apply_linear((column_indices[:, None] == torch.arange(self.shape[1])).to(self.dtype)).T


class OneDnnPrepackedWeight(PrepackedWeight):
    def _prepack(self, weight: Tensor) -> Tensor:
        return ONEDNN.prepack(weight)

    def apply_linear(self, x: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
        return ONEDNN.apply_linear(x, self.values, bias, activation)


class MklPrepackedWeight(PrepackedWeight):
    """For float32. It uses at most as many threads as prepacked it, and reserves 8 MB that it never touches."""

    setup_cost = 8  # it gains only a few percent

    def _prepack(self, weight: Tensor) -> Tensor:
        return compat.prepack_mkl_weight(weight, MKL_PREPACK_BATCH_SIZE)

    def apply_linear(self, x: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
        return ACTIVATIONS[activation][0](compat.run_mkl_linear(x, self.values, self.shape, bias))


@cache
def select_prepacked_type(dtype: torch.dtype) -> type[PrepackedWeight] | None:
    """Return the fastest prepacked layout for `dtype`, or None if this CPU supports none."""
    if not is_x86(CPU):
        return None
    if dtype != torch.float32:
        is_native = dtype == torch.bfloat16 and has_bfloat16(CPU)
        _, weight = create_random_operands((1, 40, 70), dtype)
        return OneDnnPrepackedWeight if is_native and _try_prepack(OneDnnPrepackedWeight, weight) else None
    x, weight = create_random_operands(AUTOTUNE_SHAPE, dtype)
    onednn = _try_prepack(OneDnnPrepackedWeight, weight)
    mkl = _try_prepack(MklPrepackedWeight, weight) if has_unlimited_address_space() else None
    baseline = (lambda: mkl.apply_linear(x)) if mkl else lambda: x @ weight.T
    if onednn and is_onednn_preferred(lambda: onednn.apply_linear(x), baseline):
        return OneDnnPrepackedWeight
    return MklPrepackedWeight if mkl else None


def _try_prepack(prepacked_type: type[PrepackedWeight], weight: Tensor) -> PrepackedWeight | None:
    try:
        return prepacked_type(weight)
    except Exception:  # the operators are private, and may be missing or changed
        return None
