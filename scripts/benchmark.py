"""lmppl beside its peers, on data that you name. The output is a Markdown table.

python scripts/benchmark.py causal --text wiki.test.raw --sentences sentences.txt
"""

import argparse
import importlib
import os
import pkgutil
import sys

import benchmarks
from benchmarks import timing

NOT_SUITES = {"gpu_kernels", "peers", "timing", "shapes", "workloads", "feature_cases"}


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    suites = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", choices=sorted(set(suites) - NOT_SUITES))
    name = parser.parse_args(sys.argv[1:2]).suite
    suite = importlib.import_module(f"benchmarks.{name}")
    parser = argparse.ArgumentParser(f"benchmark.py {name}", description=suite.__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="interleaved rounds; the median counts")
    suite.add_arguments(parser)
    args = parser.parse_args(sys.argv[2:])
    timing.print_header(*getattr(suite, "HEADER", timing.HEADER))
    suite.run(args)


if __name__ == "__main__":
    main()
