"""Set lmppl up in `.venv`, with nothing but Python, and run the demo or the tests.

python3 scripts/start.py demo
python3 scripts/start.py test [PYTEST ARGUMENTS]
python3 scripts/start.py test-cluster [PYTEST ARGUMENTS]

`test` leaves out the slow comparisons with other tools, unless you add `-m peer`. The checks against published values
also need LMPPL_TEST_DATA; see docs/protocols.md.

The cluster tests start Ray and an S3 server. They need Linux, Python 3.14, and SeaweedFS's `weed` on the PATH.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import venv
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PEERS = ("kenlm", "gensim")  # which the tests compare with, and which have to be compiled
PYTEST_OPTIONS = ("-n", "auto", "--maxprocesses", "4", "-m", "not peer")  # a worker takes up to 3.5 GB

# Bring up the loopback interface (ioctl SIOCSIFFLAGS with IFF_UP | IFF_RUNNING), then execute the arguments.
LOOPBACK_UP_SCRIPT = (
    "import fcntl, os, socket, struct, sys; "
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41)); os.execv(sys.argv[1], sys.argv[1:])"
)


def install_requirements(*requirements: str) -> None:
    """Run pip, unless it has already installed these for this pyproject.toml."""
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + repr(requirements).encode()).hexdigest()
    marker = ENVIRONMENT / f"installed-{digest[:12]}"
    if marker.exists():
        return
    if not PYTHON.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    print(f"Installing into {ENVIRONMENT.name}. The first time, this takes a few minutes.", file=sys.stderr)
    command = [PYTHON, "-m", "pip", "install", *requirements]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as pip:
        lines = list(report_progress(pip.stdout or ()))
    if pip.returncode:
        sys.exit(f"{''.join(lines[-40:])}pip could not install {' '.join(requirements)}.")
    marker.touch()


def report_progress(lines: Iterable[str]) -> Iterator[str]:
    """Yield pip's lines, and print the name of each package that it fetches."""
    for line in lines:
        if line.startswith("Collecting "):
            print(re.split(r"[^\w.-]", line.split()[1])[0], end=" ", file=sys.stderr, flush=True)
        elif line.startswith("Installing collected"):
            print("\nUnpacking them.", file=sys.stderr, flush=True)
        yield line


def build_peer(peer: str) -> None:
    if subprocess.run([PYTHON, "-m", "pip", "show", peer], capture_output=True).returncode:
        print(f"Compiling {peer}, for the tests to compare with.", file=sys.stderr)
        process = subprocess.run([PYTHON, ROOT / "scripts/rebuild.py", peer], capture_output=True, text=True)
        if process.returncode:
            sys.exit(process.stderr)


def run_demo(arguments: list[str]) -> int:
    lmppl, page = [PYTHON, "-m", "lmppl"], ROOT / "results" / "quickstart.html"
    if status := subprocess.call([*lmppl, "run", "configs/quickstart.yaml", *arguments], cwd=ROOT):
        return status
    if status := subprocess.call([*lmppl, "report", page.with_suffix(""), "-o", page]):
        return status
    print(f"\nThe report is {page}", file=sys.stderr)
    return 0


def run_cluster_tests(arguments: list[str]) -> int:
    """Run them in a network namespace that has only loopback, because Ray and S3 clients probe outside hosts."""
    if sys.version_info >= (3, 15):
        sys.exit(
            "Ray has no build for Python 3.15. Remove .venv, and run the cluster tests with Python 3.14."
        )
    if missing := [program for program in ("unshare", "weed") if not shutil.which(program)]:
        sys.exit(f"The cluster tests need {' and '.join(missing)} on the PATH. See docs/scaling.md.")
    install_requirements("-e", ".[dev,ray,s3]")
    pytest = [PYTHON, "-m", "pytest", "tests/distributed/test_cluster.py", *arguments]
    return subprocess.call(
        ["unshare", "--map-root-user", "--net", PYTHON, "-c", LOOPBACK_UP_SCRIPT, *pytest],
        cwd=ROOT,
        env=os.environ | {"LMPPL_TEST_CLUSTER": "1"},
    )


def main() -> int:
    if sys.version_info < (3, 14):
        sys.exit("lmppl needs Python 3.14 or later.")
    task, arguments = sys.argv[1:2], sys.argv[2:]
    if task == ["demo"]:
        install_requirements("-e", ".")
        return run_demo(arguments)
    if task == ["test"]:
        install_requirements("-e", ".[dev]")
        if sys.platform == "linux" and shutil.which("c++"):
            with ThreadPoolExecutor() as threads:
                list(threads.map(build_peer, PEERS))
        # Several test files run at a time. A thread that busy-waited would take another file's core.
        environment = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"} | os.environ
        environment.pop(
            "PYTHONDONTWRITEBYTECODE", None
        )  # or each process that a test starts would compile lmppl again
        command = [PYTHON, "-m", "pytest", *PYTEST_OPTIONS, *arguments]
        return subprocess.call(command, cwd=ROOT, env=environment)
    if task == ["test-cluster"]:
        return run_cluster_tests(arguments)
    sys.exit(__doc__)


if __name__ == "__main__":
    sys.exit(main())
