"""A simulated CUDA device for any machine. Load it with `pytest -p simulated_cuda`, in a process of its own.

Its tensors report `cuda` and get CUDA's autocast, but store their values on the CPU. Like a GPU, it rejects mixed
devices or dtypes and runs out of memory. It records synchronizations, FLOPs and the attention kernel that
torch would choose. It does not simulate timing, streams or the real kernels.
"""

import contextlib
import ctypes
import os
import traceback
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
CPU = torch.device("cpu")
H100, T4 = (9, 0), (7, 5)
MATMUL_OPS = {aten.mm.default, aten.mm.dtype, aten.addmm.default, aten.bmm.default, aten._grouped_mm.default}
# The host needs their result or its size.
SYNCHRONIZING_OPS = {
    "_local_scalar_dense",
    "nonzero",
    "equal",
    "masked_select",
    "_unique2",
    "bincount",
    "is_nonzero",
}
MIXED_DEVICE_OPS = {"_to_copy", "copy_", "index", "index_put_", "_has_compatible_shallow_copy_type"}


@dataclass
class Record:
    # Host synchronizations other than on events, by source line.
    syncs: Counter = field(default_factory=Counter)
    events: list = field(default_factory=list)  # "record" and "wait", in order
    flops: Counter = field(default_factory=Counter)  # by operator and dtype
    attention: Counter = field(default_factory=Counter)  # by kernel, batch size and sequence length
    kernels: Counter = field(default_factory=Counter)  # launches of Triton's kernels, by name
    weight_casts: int = 0


@dataclass
class Gpu:
    capability: tuple = H100
    count: int = 1
    memory: tuple = (80 << 30, 80 << 30)  # of each GPU
    broken: frozenset = frozenset()  # "kernels"
    record: Record = field(default_factory=Record)


gpu = Gpu()
allocated = Counter()
installed = None


def cpu_only():
    """Return a context manager or decorator for code that uses no GPU, which then skips the dispatch mode."""
    return _disable_current_modes()


def reset(**properties):
    vars(gpu).update(vars(Gpu(**properties)))


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host_data, device=None, requires_grad=False):
        if device is None:  # accelerate makes a parameter by calling the class of the one that it replaces
            return torch.nn.Parameter(host_data, requires_grad)
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls,
            host_data.shape,
            host_data.stride(),
            host_data.storage_offset(),
            dtype=host_data.dtype,
            device=device,
        )
        wrapper.host_data, wrapper.cuda_device = host_data, device  # `device` is a slower attribute
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})

    def data_ptr(self):
        return self.host_data.data_ptr()

    def __repr__(self):
        return f"CudaTensor({self.host_data})"

    def tolist(self):
        _record_sync()
        return self.host_data.tolist()


class _FactoryMode(TorchDispatchMode):
    """Intercept the operators that create a GPU tensor from no tensor or from a CPU tensor."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled, so the wrapper that disables Dynamo would only add overhead

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch(operation, args, kwargs or {})


@dataclass(frozen=True, slots=True)
class _OperatorTraits:
    name: str
    is_matmul: bool
    is_inplace_view: bool
    is_mutable: bool
    is_view: bool


@cache
def _get_traits(operation):
    name = operation.__name__.partition(".")[0]
    return _OperatorTraits(
        name,
        is_matmul=operation in MATMUL_OPS,
        is_inplace_view=torch.Tag.inplace_view in operation.tags,
        is_mutable=operation._schema.is_mutable,
        is_view=operation.is_view or name in ("_unsafe_view", "detach"),
    )


def _dispatch(operation, args, kwargs):
    devices, cpu_tensors, target = [], [], kwargs.get("device")
    host_args = _unwrap_tensors(args, devices, cpu_tensors)
    host_kwargs = kwargs and dict(
        zip(kwargs, _unwrap_tensors(kwargs.values(), devices, cpu_tensors), strict=True)
    )
    has_cuda_target = target is not None and target.type == "cuda"
    if not devices and not has_cuda_target:
        return operation(*args, **kwargs)
    if "kernels" in gpu.broken:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    traits = _get_traits(operation)
    name = traits.name
    if devices and name not in MIXED_DEVICE_OPS and (cpu_tensors or devices.count(devices[0]) < len(devices)):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    device = torch.device("cuda", target.index or 0) if has_cuda_target else target or devices[0]
    if _is_synchronizing(name, args, kwargs, device):
        _record_sync()

    if has_cuda_target:
        host_kwargs["device"] = CPU
    host_kwargs.pop("pin_memory", None)
    result = _compute_on_host(operation, traits, host_args, host_kwargs)
    if name == "_to_copy" and isinstance(args[0], torch.nn.Parameter) and args[0].dim() > 1:
        gpu.record.weight_casts += 1
    if target is not None and not has_cuda_target:
        return result
    if traits.is_inplace_view:
        return return_and_correct_aliasing(operation, args, kwargs, CudaTensor(result, device))
    if traits.is_mutable:
        return kwargs.get("out", args[0])
    wrap = CudaTensor if traits.is_view else _allocate_tensor
    if isinstance(result, torch.Tensor):
        return wrap(result, device)
    return tree_map_only(torch.Tensor, lambda tensor: wrap(tensor, device), result)


def _unwrap_tensors(values, devices, cpu_tensors):
    """Return `values` with the host data of each `CudaTensor`. pytree is much slower.

    Append the device of each `CudaTensor` to `devices`, and each other tensor that is no scalar to `cpu_tensors`.
    """
    unwrapped = []
    for value in values:
        kind = type(value)
        if kind is CudaTensor:
            devices.append(value.cuda_device)
            value = value.host_data
        elif kind is list or kind is tuple:
            value = _unwrap_tensors(value, devices, cpu_tensors)
        elif kind is not int and isinstance(value, torch.Tensor) and value.dim():
            cpu_tensors.append(value)
        unwrapped.append(value)
    return unwrapped


def _is_synchronizing(name, args, kwargs, device):
    if name == "_to_copy":
        return args[0].device.type != device.type and not kwargs.get("non_blocking")
    if name == "_grouped_mm":  # in any other dtype, torch loops over the groups on the host
        return args[0].dtype != torch.bfloat16
    masked = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
    return name in SYNCHRONIZING_OPS or masked


def _compute_on_host(operation, traits, args, kwargs):
    name = traits.name
    if name == "histc":  # the CPU kernel supports only floats
        return operation(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    if not traits.is_matmul:
        return operation(*args, **kwargs)
    left, right = args[1:3] if name == "addmm" else args[:2]
    if left.dtype != right.dtype:
        raise RuntimeError(f"{name}: expected one type, but got {left.dtype} and {right.dtype}")
    if operation is aten.mm.dtype:
        result = left.float() @ right.float()
    else:  # a GPU accumulates 16-bit matmuls in float32
        upcast = (arg.float() if torch.is_tensor(arg) and arg.is_floating_point() else arg for arg in args)
        result = operation(*upcast, **kwargs).to(left.dtype)
    gpu.record.flops[name, left.dtype] += 2 * result.numel() * left.shape[-1]
    return result


class _Allocation:
    """Counts `byte_count` as allocated on the GPU `index` until it is garbage-collected."""

    __slots__ = ("byte_count", "index")

    def __init__(self, index, byte_count):
        self.index, self.byte_count = index, byte_count
        allocated[index] += byte_count

    def __del__(self):
        allocated[self.index] -= self.byte_count


def _allocate_tensor(host_data, device):
    index, byte_count = device.index, host_data.nbytes
    if allocated[index] + byte_count > gpu.memory[index]:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    wrapper = CudaTensor(host_data, device)
    wrapper.allocation = _Allocation(index, byte_count)
    return wrapper


def _record_sync():
    locations = (
        f"{module}:{line}"
        for frame, line in traceback.walk_stack(None)
        if (module := frame.f_globals.get("__name__", "")).startswith(("lmppl.", "transformers."))
    )
    gpu.record.syncs[next(locations, "elsewhere")] += 1


def _create_fused_kernel(compute):
    """Wrap an operator that torch would decompose on a CPU. Autocast has already run when it is called."""

    def kernel(*args, **kwargs):
        host_args = _unwrap_tensors(args, [], [])
        host_kwargs = dict(zip(kwargs, _unwrap_tensors(kwargs.values(), [], []), strict=True))
        with _disable_current_modes():
            result = compute(*host_args, **host_kwargs)
        return _allocate_tensor(result, args[0].device)

    return kernel


def _compute_rms_norm(x, shape, weight=None, eps=None):
    if weight.dtype != x.dtype:
        raise RuntimeError("rms_norm has a fused kernel only for an input and a weight of one type")
    return torch.rms_norm(x.float(), shape, weight.float(), eps).to(x.dtype)


def _compute_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    if {key.dtype, value.dtype} != {query.dtype} or (
        attn_mask is not None and attn_mask.dtype not in (torch.bool, query.dtype)
    ):
        raise RuntimeError("attention: expected query, key, value and mask of one type")
    tensor_cores = query.itemsize == 2 and gpu.capability >= (8, 0)
    if tensor_cores and torch.backends.cuda.cudnn_sdp_enabled():
        kernel = "cudnn"
    elif tensor_cores and attn_mask is None:
        kernel = "flash"
    else:
        kernel = "efficient" if query.shape[1] == key.shape[1] else "math"
    gpu.record.attention[kernel, query.shape[0], query.shape[2]] += 1
    gpu.record.flops["attention", query.dtype] += 4 * query.numel() * key.shape[2] // (2 if is_causal else 1)
    mask = attn_mask if attn_mask is None or attn_mask.dtype == torch.bool else attn_mask.float()
    result = torch.nn.functional.scaled_dot_product_attention(
        query.float(), key.float(), value.float(), mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return result.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)


class _Stream:
    def record_event(self):
        gpu.record.events.append("record")
        return SimpleNamespace(synchronize=lambda: gpu.record.events.append("wait"))


def _install_interpreter():
    """Run Triton's kernels in its interpreter, on the tensors' host data."""
    from triton.runtime import interpreter
    from triton.tools.tensor_descriptor import TensorDescriptor

    from lmppl.models.neural.kernels.cuda import attention, autotune, gated_mlp, norm, operation, rope
    from lmppl.models.neural.lm_head import triton_head

    run, patch_language = interpreter.InterpretedFunction.run, interpreter._patch_lang
    patch_scopes = {}

    def patch_language_once(function):
        """Patch `triton.language` once per launch and module. Doing so for every call takes half the time."""
        if function.__module__ not in patch_scopes:
            patch_scopes[function.__module__] = patch_language(function)
        return patch_scopes[function.__module__]

    def launch_kernel(kernel, *args, **kwargs):
        widened = []  # the interpreter has no bfloat16 arithmetic, so it gets float32 copies

        def to_host(argument):
            if isinstance(argument, TensorDescriptor):
                return replace(argument, base=to_host(argument.base))
            if not isinstance(argument, torch.Tensor):
                return argument
            if not isinstance(argument, CudaTensor):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            data = argument.host_data.detach()
            if data.dtype != torch.bfloat16:
                return data
            widened.append((data, torch.empty_strided(data.shape, data.stride()).copy_(data)))
            return widened[-1][1]

        gpu.record.kernels[kernel.__name__] += 1
        patch_scopes.clear()
        with _disable_current_modes():
            run(kernel, *map(to_host, args), **kwargs)
            for data, copy in widened:
                data.copy_(copy)

    interpreter.InterpretedFunction.run, interpreter._patch_lang = launch_kernel, patch_language_once
    # Without `debug`, the interpreter would compute an overflow condition for each integer operator and discard it.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    # It builds a table of all dtypes in each call.
    get_numpy_dtype, numpy_dtypes = interpreter._get_np_dtype, {}
    interpreter._get_np_dtype = lambda dtype: (
        numpy_dtypes.get(name := dtype.scalar.name) or numpy_dtypes.setdefault(name, get_numpy_dtype(dtype))
    )
    autotune.COMPILER_THREADS = 1  # the interpreter is not thread-safe
    operation.create_generator = lambda device, seed: torch.Generator().manual_seed(seed)
    for kind in (attention.Attention, gated_mlp.GatedMatmul, norm.Norm, rope.Rope, triton_head.HeadScores):
        kind.tuning_tokens = 8


def _get_device_index(device):
    return device if isinstance(device, int) else torch.device(device or "cuda").index or 0


def _add_device_index(argument):
    return "cuda:0" if isinstance(argument, str | torch.device) and str(argument) == "cuda" else argument


def install():
    """Patch torch to report a CUDA device for the rest of the process."""
    global installed
    os.environ |= {
        "HF_DEACTIVATE_ASYNC_LOAD": "1",
        "TRITON_INTERPRET": "1",
    }  # a dispatch mode is thread-local
    import reference
    import tiny
    import torch._dynamo
    import transformers.modeling_layers  # noqa: F401

    import lmppl.models.neural.loading.checkpoint_scorer  # noqa: F401 (import the libraries before torch is patched)
    from lmppl.models.neural.engine import weights

    torch.set_num_threads(1)
    weights.PLAIN_TYPES.add(CudaTensor)
    with contextlib.suppress(ImportError):
        _install_interpreter()

    # CUDA's device guard needs a driver, so replace it with the no-op guard of `meta`.
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    guards = (ctypes.c_void_p * 21).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[14]
    stream, guard = _Stream(), type("Guard", (contextlib.nullcontext,), {})
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: gpu.count,
        current_device=lambda: 0,
        _lazy_init=lambda: None,
        get_device_capability=lambda device=None: gpu.capability,
        get_device_properties=lambda device=None: SimpleNamespace(
            name="simulated",
            memory_clock_rate=2619000,
            memory_bus_width=5120,
            major=gpu.capability[0],
            minor=gpu.capability[1],
            total_memory=gpu.memory[_get_device_index(device)],
        ),
        get_device_name=lambda device=None: f"simulated {gpu.capability}",
        is_bf16_supported=lambda *_, **__: True,
        mem_get_info=lambda device=None: (
            gpu.memory[_get_device_index(device)] - allocated[_get_device_index(device)],
            gpu.memory[_get_device_index(device)],
        ),
        memory_reserved=lambda device=None: allocated[_get_device_index(device)],
        memory_allocated=lambda device=None: allocated[_get_device_index(device)],
        empty_cache=lambda: None,
        current_stream=lambda device=None: stream,
        is_current_stream_capturing=lambda: False,
        manual_seed_all=lambda seed: None,
        device=guard,
        device_of=guard,
    )
    vars(torch.accelerator).update(
        get_memory_info=torch.cuda.mem_get_info,
        memory_reserved=torch.cuda.memory_reserved,
        memory_allocated=torch.cuda.memory_allocated,
    )
    # Its first use caches the tensor factory functions, and must see the unpatched ones.
    with torch.device("meta"):
        torch.empty(0)
    create_tensor = torch.tensor  # it builds its result with the dispatch modes off
    torch.tensor = lambda *data, device=None, **kwargs: create_tensor(*data, **kwargs).to(device=device)
    move = torch.Tensor.to  # the substituted guard would treat a CUDA device without an index as `meta`
    torch.Tensor.to = lambda tensor, *args, **kwargs: move(
        tensor,
        *map(_add_device_index, args),
        **{name: _add_device_index(value) for name, value in kwargs.items()},
    )
    torch.Tensor.pin_memory = lambda tensor: tensor
    installed = torch.library.Library("aten", "IMPL")
    installed.impl("scaled_dot_product_attention", _create_fused_kernel(_compute_attention), "AutogradCUDA")
    installed.impl("rms_norm", _create_fused_kernel(_compute_rms_norm), "AutogradCUDA")
    _FactoryMode().__enter__()
    # These use only the CPU, and run several times as fast without the dispatch mode.
    reference.log_probs = cpu_only()(reference.log_probs)
    tiny.create_model = cpu_only()(tiny.create_model)


def to_cuda(model):
    """Move `model` like `model.cuda()`, which would untie tied weights for a tensor subclass."""
    moved = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight not in moved:
                moved[weight] = torch.nn.Parameter(weight.detach().to("cuda"))
            module._parameters[name] = moved[weight]
        module._buffers.update(
            {name: buffer.to("cuda") for name, buffer in module.named_buffers(recurse=False)}
        )
    return model


def pytest_configure(config):
    if config.pluginmanager.hasplugin(__name__):
        install()
