"""Precision policies, and a context that runs a model under one without modifying or copying its weights."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lmppl.models.neural.compat import map_leaves
from lmppl.models.neural.engine.clone import ModuleWrapper
from lmppl.models.neural.engine.devices import has_bfloat16, has_int8
from lmppl.models.neural.engine.weights import is_plain_parameter


@dataclass(frozen=True)
class PrecisionPolicy:
    name: str
    matmul_dtype: torch.dtype  # of the matmul operands
    residual_dtype: torch.dtype = torch.float32  # of the residual stream and all other activations
    tf32: bool = False
    int8_head: bool = False

    @property
    def is_mixed(self) -> bool:
        return self.matmul_dtype != self.residual_dtype

    @property
    def without_autocast(self) -> "PrecisionPolicy":
        return replace(self, matmul_dtype=self.residual_dtype)


def create_uniform_policy(dtype: torch.dtype) -> PrecisionPolicy:
    return PrecisionPolicy(str(dtype).removeprefix("torch."), dtype, dtype)


FLOAT32 = create_uniform_policy(torch.float32)
TF32 = PrecisionPolicy("tf32", torch.float32, tf32=True)
MIXED_FLOAT16 = PrecisionPolicy("mixed-float16", torch.float16)
MIXED_BFLOAT16 = PrecisionPolicy("mixed-bfloat16", torch.bfloat16)
INT8_HEAD = PrecisionPolicy("int8-head", torch.float32, int8_head=True)
MIN_LM_HEAD_FRACTION = 0.15  # of the parameters; quantizing a smaller LM head to int8 would gain under 10%
POLICY_BY_PRECISION = {
    "exact": FLOAT32,
    "float16": create_uniform_policy(torch.float16),
    "bfloat16": create_uniform_policy(torch.bfloat16),
}


def resolve_precision(device: torch.device, requested: str | None) -> str:
    """Return the `requested` value of `--precision`, or the default for `device` if it is None."""
    return requested or ("fast" if device.type == "cuda" else "exact")


def get_fast_policies(
    device: torch.device, has_experts: bool, lm_head_fraction: float
) -> list[PrecisionPolicy]:
    """Return the policies that `--precision fast` tries, in order.

    float16 is as fast as bfloat16 and far more accurate, unless it overflows. But torch's grouped matmul for the
    experts of a layer accepts only bfloat16, and in float16 the host would launch one kernel per expert.
    """
    if device.type != "cuda":
        use_int8 = has_int8(device) and lm_head_fraction >= MIN_LM_HEAD_FRACTION
        return [MIXED_BFLOAT16] * has_bfloat16(device) + [INT8_HEAD] * use_int8
    if not has_bfloat16(device):
        return [MIXED_FLOAT16]
    return [MIXED_BFLOAT16, MIXED_FLOAT16, TF32] if has_experts else [MIXED_FLOAT16, MIXED_BFLOAT16, TF32]


@contextmanager
def use_precision(policy: PrecisionPolicy, device: torch.device, cast_weights: bool) -> Iterator[None]:
    """Run under `policy`, regardless of the caller's autocast and TF32 settings.

    Pass `cast_weights` if the weights are stored in a dtype other than `policy.residual_dtype`.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        autocast_dtype = policy.matmul_dtype if policy.is_mixed else None
        stack.enter_context(
            torch.autocast(device.type, autocast_dtype, enabled=policy.is_mixed, cache_enabled=False)
        )
        if device.type == "cpu":
            stack.enter_context(_CPU_FLAGS.override("ieee"))
        else:
            stack.enter_context(GPU_LOCK)
            stack.enter_context(_GPU_FLAGS.override("tf32" if policy.tf32 else "ieee"))
        if cast_weights:
            stack.enter_context(_WeightCastMode(policy.residual_dtype))
        yield


class _Float32PrecisionFlags:
    """Override the process-wide `fp32_precision` of one backend. The last thread to exit restores it.

    An unset flag inherits from its backend, and that from the generic flag. torch reports only the resolved value,
    and writing that back would end the inheritance. So the override sets the backend's flag, and then only the
    operator flags that do not follow it.
    """

    _lock = threading.Lock()  # shared, because every backend inherits from the generic flag

    def __init__(self, backend: Any, *operators: Any) -> None:
        self._backend, self._operators, self._user_count = backend, operators, 0
        self._restore_stack = ExitStack()

    @contextmanager
    def override(self, precision: str) -> Iterator[None]:
        with self._lock:
            self._user_count += 1
            if any(self._differs(operator, precision) for operator in self._operators):
                self._restore_stack.callback(self._set_backend_flag, self._read_backend_flag())
                self._set_backend_flag(precision)
            for operator in self._operators:
                if self._differs(operator, precision):
                    self._restore_stack.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
                    operator.fp32_precision = precision
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    self._restore_stack.close()

    @staticmethod
    def _differs(operator: Any, precision: str) -> bool:
        return operator.fp32_precision.replace("none", "ieee") != precision

    def _read_backend_flag(self) -> str:
        """Return the backend's flag without inheritance: "none" if it is unset."""
        generic_precision = _BACKENDS.fp32_precision
        _BACKENDS.fp32_precision = "none"
        precision, _BACKENDS.fp32_precision = self._backend.fp32_precision, generic_precision
        return precision

    def _set_backend_flag(self, precision: str) -> None:
        if self._backend is _BACKENDS.mkldnn:  # whose `fp32_precision` setter writes the generic flag
            self._backend.set_flags(_fp32_precision=precision)
        else:
            self._backend.fp32_precision = precision


_BACKENDS: Any = torch.backends
_CPU_FLAGS = _Float32PrecisionFlags(_BACKENDS.mkldnn, _BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv)
# cuDNN's flag is that of the whole CUDA backend.
_GPU_FLAGS = _Float32PrecisionFlags(_BACKENDS.cudnn, _BACKENDS.cuda.matmul, _BACKENDS.cudnn.conv)
# Only one thread at a time enqueues GPU work, because the TF32 flags and the SDPA backend are process-wide.
GPU_LOCK = threading.RLock()


class _WeightCastMode(TorchFunctionMode):
    """Cast each weight to `dtype` for the duration of the operator that reads it.

    A 16-bit model then runs in float32 with extra memory for one float32 matrix instead of a float32 model.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = getattr(getattr(func, "__self__", None), "__name__", None)
        if attribute in _LAYOUT_ATTRIBUTES or func in _LAYOUT_METHODS:
            return func(*args, **(kwargs or {}))
        if attribute == "dtype" and is_plain_parameter(args[0]):
            return self.dtype
        # Index before casting: the embedding table is the largest matrix.
        if func is torch.nn.functional.embedding:
            return func(*args, **(kwargs or {})).to(self.dtype)
        cast_inputs = map_leaves(torch.nn.Parameter, self._cast_weight, (args, kwargs or {}))
        return func(*cast_inputs[0], **cast_inputs[1])

    def _cast_weight(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.to(self.dtype) if is_plain_parameter(weight) else weight


_LAYOUT_ATTRIBUTES = ("shape", "device", "ndim", "is_cuda", "requires_grad")
_LAYOUT_METHODS = (torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.is_floating_point)


class CastExperts(ModuleWrapper):
    """Run MoE experts in `dtype`. Autocast does not cover them, so they would run in their stored dtype."""

    def __init__(self, experts: torch.nn.Module, dtype: torch.dtype) -> None:
        super().__init__(experts)
        self.matmul_dtype = dtype

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        parameters = self.wrapped.named_parameters(recurse=False)
        weights = {name: weight.to(self.matmul_dtype) for name, weight in parameters if not weight.is_meta}
        return torch.func.functional_call(self.wrapped, weights, args, kwargs)
