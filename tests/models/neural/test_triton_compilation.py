"""Every kernel compiles for each generation of GPU, within its shared memory. This needs no GPU."""

from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from kernel_operations import create_operations  # noqa: E402

SHARED_MEMORY_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}
OPERATIONS = create_operations(torch.device("cpu"), large=True)
AMPERE_KERNELS = {}  # compiled for capability 80, by their TritonGPU IR


class DuplicateKernelError(Exception):
    """Stops a compilation whose result is already known. Its argument is that kernel."""


@pytest.fixture(params=SHARED_MEMORY_BYTES)
def compile_config(request, monkeypatch):
    """Compiles the kernels that a configuration would launch, with the real arguments' specializations.

    Capability 89 runs the binaries of 80. So if a kernel has the same TritonGPU IR on both, which determines its
    shared memory and its matrix instructions, it is lowered to a binary only for 80.
    """
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
        get_current_device=lambda: -request.param,  # Triton keeps the compiled kernels by device
        get_current_stream=lambda device: 0,
    )
    kernels, run, make_llir = [], triton.JITFunction.run, CUDABackend.make_llir

    def lower_unless_duplicate(backend, module, *args):
        if request.param == 89 and (kernel := AMPERE_KERNELS.get(str(module).replace("cuda:89", "cuda:80"))):
            raise DuplicateKernelError(kernel)
        return make_llir(backend, module, *args)

    def record_kernel(*args, **kwargs):
        try:
            kernel = run(*args, **kwargs | {"warmup": True})
        except DuplicateKernelError as error:
            (kernel,) = error.args
        if request.param == 80:
            AMPERE_KERNELS[kernel.asm["ttgir"]] = kernel
        kernels.append(kernel)

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(CUDABackend, "make_llir", lower_unless_duplicate)
    monkeypatch.setattr(triton.JITFunction, "run", record_kernel)

    def compile_kernels(operation, config):
        kernels.clear()
        operation.run_triton(config, *operation.create_inputs(128))
        return list(kernels)

    return request.param, compile_kernels


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_smallest_configuration_of_each_kernel_fits(compile_config, name):
    (capability, compile_kernels), operation = compile_config, OPERATIONS[name]
    configs = operation.get_configs()
    # Configurations of different lengths launch different kernels.
    for length in {len(config) for config in configs}:
        smallest = min(config for config in configs if len(config) == length)
        kernel, *_ = compile_kernels(operation, smallest)
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY_BYTES[capability]
        assert "atom." not in kernel.asm["ptx"]  # atomic sums would make results differ between runs
        if length > 2:  # it multiplies matrices
            assert ("wgmma" if capability == 90 else "mma.sync") in kernel.asm["ptx"]
