"""The state of the running forward pass that lmppl's attention functions read.

It is passed in a context variable, since not every architecture passes keyword arguments down to its attention.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from lmppl.models.neural.kernels.packed_attention import PackedKernel
from lmppl.models.neural.kernels.packed_layout import PackedLayout
from lmppl.models.neural.kernels.sdpa import UnmaskedKernel


@dataclass(frozen=True)
class AttentionContext:
    unmasked_kernel: UnmaskedKernel
    packed_kernel: PackedKernel
    layout: PackedLayout | None  # None unless the runner packs rows
    config: Any  # of the model


_CONTEXT: ContextVar[AttentionContext] = ContextVar("attention")


def get_attention_context() -> AttentionContext:
    return _CONTEXT.get()


@contextmanager
def use_attention_context(context: AttentionContext) -> Iterator[None]:
    token = _CONTEXT.set(context)
    try:
        yield
    finally:
        _CONTEXT.reset(token)
