"""Select a device, and query its memory and capabilities."""

import logging
import os

import psutil
import torch

from lmppl.config.settings import SettingError
from lmppl.errors import summarize_error
from lmppl.models.neural import compat
from lmppl.models.neural.engine.thread_pool import get_intra_op_thread_count

# Per thread: enough for peak matmul throughput. Larger batches only overflow the caches.
CPU_BATCH_TOKENS = 1024
MAX_CPU_BATCH_TOKENS = 4096
MAX_GPU_BATCH_TOKENS = 1 << 16
PEAK_ACTIVATION_VECTORS = 32  # float32 vectors of `hidden_size` per token at a layer's memory peak


def choose_device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        return _choose_default_device()
    if name == "cuda" and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1 and torch.cuda.is_available():
        # Assign one GPU to each worker.
        name = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda", "mps"):
        raise SettingError("device", f"--device can't be {name!r}. Use cpu, cuda, cuda:N or mps.")
    if device.type != "cpu" and (reason := _get_device_error(device)):
        raise SettingError(
            "device",
            f"--device {name}: torch {torch.__version__} {reason}. "
            "Use --device cpu, or check the driver and the build of torch.",
        )
    return device


def choose_worker_device(name: str | None, ray_address: str | None) -> torch.device:
    """Return the device of the processes that will score. A Ray cluster can have GPUs that this machine lacks."""
    if ray_address and name in (None, "auto", "cuda") and not torch.cuda.is_available():
        from lmppl.utils.ray_cluster import has_gpu_nodes

        if name == "cuda" or has_gpu_nodes(ray_address):
            return torch.device("cuda")
    return choose_device(name)


def reject_other_device(actual: torch.device, requested_name: str | None) -> None:
    """Raise `SettingError` if the `device` setting differs from the device of a caller's model."""
    requested = choose_device(requested_name) if requested_name else actual
    if requested.type != actual.type or requested.index not in (None, actual.index or 0):
        raise SettingError(
            "device",
            f"device is {requested_name!r}, but the model is on {actual}, and lmppl never moves it. "
            "Call model.to, or drop the setting.",
        )


def _choose_default_device() -> torch.device:
    try:
        return choose_device("cuda" if torch.cuda.is_available() else "cpu")
    except SettingError as error:
        logging.getLogger("lmppl").warning("Falling back to the CPU. %s", error)
        return torch.device("cpu")


def _get_device_error(device: torch.device) -> str | None:
    """Return why torch can't use `device`, or None. A build may detect a GPU but lack kernels for it."""
    device_count = getattr(torch, device.type).device_count()
    if (device.index or 0) >= device_count:
        return f"finds {device_count} {device.type.upper()} devices"
    try:
        torch.ones(1, device=device)
    except RuntimeError as error:
        # The user can free a full GPU, so it is no reason to fall back to a CPU that is 100 times slower.
        if not is_out_of_memory(error):
            return f"can't run on this GPU ({summarize_error(error)})"
    return None


def get_free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def estimate_token_capacity(device: torch.device, hidden_size: int) -> int:
    """Return how many tokens' activations fit in half of the free memory of `device`."""
    return get_free_bytes(device) // 2 // (4 * PEAK_ACTIVATION_VECTORS * hidden_size)


def choose_batch_tokens(device: torch.device, hidden_size: int) -> int:
    """Return the default token budget of a batch on `device`."""
    if device.type == "cpu":
        return min(CPU_BATCH_TOKENS * get_intra_op_thread_count(), MAX_CPU_BATCH_TOKENS)
    if device.type != "cuda":
        return MAX_CPU_BATCH_TOKENS
    # A larger `hidden_size` saturates the device with fewer tokens, and smaller batches update the progress and the
    # stored results more often.
    token_count = min(estimate_token_capacity(device, hidden_size), (1 << 26) // hidden_size)
    return min(MAX_GPU_BATCH_TOKENS, 1 << max(9, token_count.bit_length() - 1))


def estimate_gpu_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Estimate a model's FLOP/s on this GPU generation, accurately enough to tell a short job from a long one."""
    major, _ = torch.cuda.get_device_capability(device)
    half_flops = 300e12 if major >= 9 else 100e12 if major == 8 else 20e12
    return half_flops / 8 if dtype == torch.float32 else half_flops


def is_x86(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def has_bfloat16(device: torch.device) -> bool:
    """Return True if `device` has native bfloat16 matmuls and torch is not limited to an older instruction set."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return is_x86(device) and compat.has_cpu_bfloat16()


def has_int8(device: torch.device) -> bool:
    """Return True if `device` is a CPU with VNNI int8 dot products and torch is not limited to AVX2."""
    has_avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and compat.has_cpu_vnni()


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    has_oom_message = any(
        marker in text for marker in ("out of memory", "can't allocate memory", "alloc_failed")
    )
    return has_oom_message or isinstance(error, torch.OutOfMemoryError | MemoryError)
