"""CPU matmul backends, and autotuning to select the fastest."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from lmppl.models.neural import compat
from lmppl.models.neural.engine.devices import has_bfloat16, is_x86
from lmppl.models.neural.engine.thread_pool import run_on_batch_thread
from lmppl.models.neural.engine.timing import is_candidate_faster

CPU = torch.device("cpu")
# (row_count, in_features, out_features). oneDNN's slowdown on a transposed weight shows only with a realistic
# out_features.
AUTOTUNE_SHAPE = (96, 384, 3072)
# oneDNN may be this fraction slower, since it recovers that by fusing activations.
ONEDNN_SLOWDOWN_TOLERANCE = 0.03
GELU_BLOCK_SIZE = 1 << 16  # elements per thread, which stay in its cache between passes


def apply_tanh_gelu(x: Tensor) -> Tensor:
    """Compute `gelu(x, approximate="tanh")`, possibly in place, with sigmoid, which is 5 times faster on a CPU."""
    if x.device.type != "cpu" or x.dtype != torch.float32:
        return functional.gelu(x, approximate="tanh")
    linear_term = torch.tensor(1.5957691216057308)
    for block in x.view(-1).split(GELU_BLOCK_SIZE * torch.get_num_threads()):
        block.mul_(linear_term.addcmul(block, block, value=0.07135481627260025).mul_(block).sigmoid_())
    return x


# For each activation: its function, and oneDNN's name and algorithm for it.
ACTIVATIONS: dict[str | None, tuple[Callable[[Tensor], Tensor], str, str]] = {
    None: (lambda x: x, "none", ""),
    "gelu": (functional.gelu, "gelu", "none"),
    "tanh-gelu": (apply_tanh_gelu, "gelu", "tanh"),
    "silu": (partial(functional.silu, inplace=True), "swish", ""),
    "relu": (torch.relu_, "relu", ""),
}


class MatmulBackend:
    """torch's default matmul: MKL on x86."""

    def apply_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        """Compute `activation(x @ weight.T + bias)` in the dtype of `x`."""
        return ACTIVATIONS[activation][0](functional.linear(x, weight, bias))

    def add_linear(self, x: Tensor, weight: Tensor, addend: Tensor) -> Tensor:
        """Compute `x @ weight.T + addend` with a single rounding."""
        return torch.addmm(addend, x, weight.T)


class OneDnnBackend(MatmulBackend):
    """oneDNN, through the private operators that torch.compile uses."""

    def apply_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        _, name, variant = ACTIVATIONS[activation]
        return compat.run_onednn_linear(x, weight, bias, name, variant)

    def add_linear(self, x: Tensor, weight: Tensor, addend: Tensor) -> Tensor:
        return compat.run_onednn_linear_add(x, weight, addend)

    def prepack(self, weight: Tensor) -> Tensor:
        return compat.prepack_onednn_weight(weight.contiguous(), 1024)


class EmulatedHalfBackend(MatmulBackend):
    """Emulate 16-bit matmuls on a CPU without them: accumulate in float32 and round the result, as hardware does."""

    def apply_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        backend = select_matmul_backend(CPU, torch.float32)
        with torch.autocast("cpu", enabled=False):
            output = backend.apply_linear(
                x.float(), weight.float().contiguous(), None if bias is None else bias.float(), activation
            )
        return output.to(x.dtype)

    def add_linear(self, x: Tensor, weight: Tensor, addend: Tensor) -> Tensor:
        return self.apply_linear(x.float(), weight).add_(addend).to(x.dtype)


TORCH, ONEDNN, EMULATED = MatmulBackend(), OneDnnBackend(), EmulatedHalfBackend()


def select_matmul_backend(
    device: torch.device, dtype: torch.dtype, transposed: bool = False
) -> MatmulBackend:
    """Select the backend for weights stored as in `nn.Linear`, or `transposed` as in GPT-2."""
    if not is_x86(device):
        return TORCH
    if dtype != torch.float32:
        is_native = dtype == torch.bfloat16 and has_bfloat16(device)
        return EMULATED if not is_native else ONEDNN if _is_onednn_usable(dtype, transposed) else TORCH
    return ONEDNN if _is_onednn_usable(dtype, transposed) and _autotune_onednn(transposed) else TORCH


def create_random_operands(
    shape: tuple[int, int, int], dtype: torch.dtype, transposed: bool = False
) -> tuple[Tensor, Tensor]:
    """Create an input [row_count, in_features] and a weight [out_features, in_features]."""
    generator, (row_count, in_features, out_features) = torch.Generator().manual_seed(0), shape
    x, weight = (
        torch.rand(count, in_features, generator=generator, dtype=dtype, device=CPU)
        for count in (row_count, out_features)
    )
    return x, weight.T.contiguous().T if transposed else weight


def is_onednn_preferred(onednn: Callable[[], object], baseline: Callable[[], object]) -> bool:
    """Time both on a batch's threads. oneDNN is twice as fast as MKL on some CPUs, and 10% slower on others."""

    def compare_timings() -> bool:
        with torch.autocast("cpu", enabled=False):
            return is_candidate_faster(onednn, baseline, -ONEDNN_SLOWDOWN_TOLERANCE)

    return run_on_batch_thread(compare_timings)


@cache
def _is_onednn_usable(dtype: torch.dtype, transposed: bool) -> bool:
    """Check the result of the private operators, which may be missing or changed."""
    x, weight = create_random_operands((5, 40, 70), dtype, transposed)
    try:
        actual, expected = ONEDNN.apply_linear(x, weight), x.double() @ weight.double().T
        return torch.allclose(actual.double(), expected, rtol=16 * torch.finfo(dtype).eps)
    except Exception:
        return False


@cache
def _autotune_onednn(transposed: bool) -> bool:
    x, weight = create_random_operands(AUTOTUNE_SHAPE, torch.float32, transposed)
    return is_onednn_preferred(lambda: ONEDNN.apply_linear(x, weight), lambda: TORCH.apply_linear(x, weight))
