"""The rate of each Triton kernel that a job has used, beside those of the libraries."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.timing import print_row
from lmppl.models.neural.kernels.cuda import autotune
from lmppl.models.neural.kernels.cuda.attention import Attention
from lmppl.models.neural.kernels.cuda.gated_mlp import GatedMatmul
from lmppl.models.neural.kernels.cuda.operation import Operation
from lmppl.models.neural.lm_head.triton_head import HeadScores


@torch.no_grad()
def print_kernel_rates(shape: str) -> None:
    for operation, result in autotune.RESULTS.items():
        inputs = operation.create_inputs(operation.tuning_tokens)
        configs = [config for config in operation.get_configs() if str(config) in result.seconds]
        calls = {f"Triton {config}": partial(operation.run_triton, config, *inputs) for config in configs}
        calls |= _get_library_calls(operation, inputs)
        work, unit = _count_work(operation, inputs)
        seconds = autotune.measure_calls(list(calls.values()))
        rates = "; ".join(
            f"{name} {work / value / 1e12:.3g}" for name, value in zip(calls, seconds, strict=True)
        )
        variant = getattr(
            operation, "layout_kind", "with the residual sum" * getattr(operation, "has_addend", 0)
        )
        print_row(
            f"{shape}, {type(operation).__name__} {variant}".strip(),
            unit,
            rates,
            f"uses {result.config or 'torch'}",
            "",
            "",
        )


def _get_library_calls(operation: Operation, inputs: tuple[Any, ...]) -> dict[str, Callable[[], Any]]:
    def run_torch(*backends: SDPBackend) -> None:
        with sdpa_kernel(
            [*backends, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], set_priority=True
        ):
            operation.run_torch(*inputs)

    calls: dict[str, Callable[[], Any]] = {"torch": run_torch}
    if isinstance(operation, Attention) and operation.layout_kind == "rectangle":
        calls["cuDNN"] = partial(run_torch, SDPBackend.CUDNN_ATTENTION)
    if isinstance(operation, GatedMatmul):
        calls["cuBLAS, the matmul alone"] = partial(torch.nn.functional.linear, *inputs)
    if isinstance(operation, HeadScores) and len(operation.shapes) == 1:
        targets, ((head, states),) = inputs
        calls["cuBLAS, the matmul alone"] = partial(torch.nn.functional.linear, states, head.weight[:-37])
        if find_spec("cut_cross_entropy"):
            from cut_cross_entropy import linear_cross_entropy

            calls["cut-cross-entropy"] = partial(linear_cross_entropy, states, head.weight, targets)
    return calls


def _count_work(operation: Operation, inputs: tuple[Any, ...]) -> tuple[float, str]:
    """Return the operations that the result needs, or else the bytes that it has to read and write."""
    if isinstance(operation, Attention):
        layout, options = inputs[3:]
        pair_count = (layout.positions + 1).clip(max=options.sliding_window).sum()
        return 2.0 * pair_count * operation.head_count * (operation.key_dim + operation.value_dim), "TFLOP/s"
    if isinstance(operation, GatedMatmul):
        return 2.0 * len(inputs[0]) * inputs[1].numel(), "TFLOP/s"
    if isinstance(operation, HeadScores):
        return sum(2.0 * len(states) * head.weight.numel() for head, states in inputs[1]), "TFLOP/s"
    tensors = {
        id(item): item for item in (*inputs, *operation.run_torch(*inputs)) if isinstance(item, torch.Tensor)
    }
    return sum(tensor.nbytes for tensor in tensors.values()), "TB/s"
