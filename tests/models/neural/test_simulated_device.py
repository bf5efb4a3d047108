"""Run the CUDA tests on the simulated device, which needs Linux, no real GPU and a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

DIRECTORY = Path(__file__).parent


@pytest.mark.select_if(sys.platform == "linux" and not torch.cuda.is_available())
def test_the_cuda_tests_pass_and_none_is_skipped():
    options = ["-q", "--tb=short", "-p", "simulated_cuda", "--fail-on-skip"]
    command = [sys.executable, "-m", "pytest", *options, *sorted(DIRECTORY.glob("test_cuda*.py"))]
    process = subprocess.run(command, capture_output=True, text=True, cwd=DIRECTORY.parents[2])
    assert process.returncode == 0, process.stdout[-8000:] + process.stderr[-2000:]
