"""Install kenlm or gensim into the Python that runs this. It needs a C++ compiler.

python scripts/rebuild.py kenlm

Neither has a wheel for Python 3.14, and the C in their source releases comes from a Cython that is too old for it.
So that C is generated again.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RELEASES = {"kenlm": "0.3.0", "gensim": "4.4.0"}


def run_module(*arguments: str | Path, directory: Path) -> None:
    subprocess.run([sys.executable, "-m", *arguments], cwd=directory, check=True)


def install_package(name: str, directory: Path) -> None:
    run_module(
        "pip", "download", "--no-deps", "--no-binary", name, f"{name}=={RELEASES[name]}", directory=directory
    )
    source = directory / f"{name}-{RELEASES[name]}"
    with tarfile.open(f"{source}.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    if name == "kenlm":
        run_module("pip", "install", "--target", "tools", "cython", directory=directory)
        run_module("cython", "--cplus", "-2", source / "python/kenlm.pyx", directory=directory / "tools")
    else:
        # The release lacks the Cython source of gensim's edit distances, which topic models don't use.
        (source / "gensim/similarities/fastss.pyx").write_text("FastSS = editdist = None\n")
        for generated in [*source.rglob("*.c"), *source.rglob("*.cpp")]:  # its own build then makes them
            generated.unlink()
    run_module("pip", "install", source, directory=directory)


def main() -> None:
    if len(sys.argv) != 2 or sys.argv[1] not in RELEASES:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as directory:
        try:
            install_package(sys.argv[1], Path(directory))
        except subprocess.CalledProcessError:
            sys.exit(f"{sys.argv[1]} could not be built. The lines above say why.")


if __name__ == "__main__":
    main()
