"""The disk cache of compiled kernels."""

import runpy
import subprocess
import sys

import pytest

SCRIPT = """
import sys
from lmppl.utils.jit import compile_kernel

@compile_kernel
def add_one(value):
    return value + 1

outcome = add_one(1), len(add_one.stats.cache_hits)
print(*outcome, "scipy.linalg" in sys.modules)
"""
COMPILED = (2, 0)


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Save `SCRIPT` where no `__pycache__` directory can be created. Permissions would not stop root."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", "")
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (tmp_path / "__pycache__").touch()
    (path := tmp_path / "kernels.py").write_text(SCRIPT)
    return path


def run_script(script, cache_directory, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(cache_directory))
    return runpy.run_path(str(script), run_name="__main__")["outcome"]


def test_read_only_package_uses_the_user_cache_and_replaces_corrupt_files(script, tmp_path, monkeypatch):
    cache_directory = tmp_path / "cache"
    assert run_script(script, cache_directory, monkeypatch) == COMPILED
    (index_path,) = cache_directory.rglob("*.nbi")
    index_path.write_bytes(index_path.read_bytes()[:40])
    assert run_script(script, cache_directory, monkeypatch) == COMPILED
    # A new process loads the kernel from the cache, without importing SciPy.
    command = [
        sys.executable,
        "-c",
        "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')",
        script,
    ]
    assert subprocess.check_output(command, text=True) == "2 1 False\n"


def test_kernel_runs_without_any_writable_directory(script, tmp_path, monkeypatch):
    assert run_script(script, tmp_path / "__pycache__/cache", monkeypatch) == COMPILED
