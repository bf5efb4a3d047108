"""Copies between the host and a device that do not synchronize."""

from collections.abc import Callable

import numpy as np
import torch


def copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def copy_to_host_async(tensors: dict[str, torch.Tensor]) -> Callable[[], dict[str, np.ndarray]]:
    """Start copying `tensors` to the host. Return a function that waits for these copies, not for later work."""
    copies = {name: tensor.to("cpu", non_blocking=tensor.is_cuda) for name, tensor in tensors.items()}
    streams = {torch.cuda.current_stream(tensor.device) for tensor in tensors.values() if tensor.is_cuda}
    events = [stream.record_event() for stream in streams]

    def wait_for_copies() -> dict[str, np.ndarray]:
        for event in events:
            event.synchronize()
        return {name: copy.numpy() for name, copy in copies.items()}

    return wait_for_copies
