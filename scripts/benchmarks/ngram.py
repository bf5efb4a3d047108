"""N-gram models beside the kenlm module: filtering on one core and on two, and loading an ARPA file."""

import argparse
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.timing import (
    compare_times,
    limit_cores,
    print_row,
    run_command,
    run_lmppl_command,
    time_interleaved,
)

SENTENCE = "the end of the line"
# Each runs with the path of a model, and without one to measure the interpreter and its imports.
_LOAD_SCRIPTS = {
    "lmppl": f"""
import sys, lmppl
lmppl.evaluate("uniform", ["a"], tokenizer="byte")
print(lmppl.evaluate(sys.argv[1], [{SENTENCE!r}]).log_likelihood if sys.argv[1:] else 0)
""",
    "kenlm": f"""
import math, sys, kenlm
print(kenlm.Model(sys.argv[1]).score({SENTENCE!r}) * math.log(10) if sys.argv[1:] else 0)
""",
}
_LOAD_NUMBA = 'lmppl.evaluate("uniform", ["a"], train=["a"])'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", type=Path, nargs="+", help="ARPA files and KenLM binaries")
    parser.add_argument(
        "--data", type=Path, help="JSON Lines to filter; without it, only loading is measured"
    )
    parser.add_argument("--max-perplexity", type=float, default=1000)


def run(args: argparse.Namespace) -> None:
    for model in args.models:
        run_lmppl_command("score", "--text", SENTENCE, "-m", model)  # compiles the kernels
        if args.data:
            _compare_filtering(model, args)
        else:
            _compare_loading(model, args.rounds)


def _compare_filtering(model: Path, args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory) / "out"

        def run_lmppl(core_count: int) -> float:
            shutil.rmtree(output, ignore_errors=True)
            flags = "-o", output, "--max-perplexity", args.max_perplexity, "--workers", core_count, "--json"
            with limit_cores(core_count):
                return json.loads(run_lmppl_command("filter", args.data, "-m", model, *flags)[0])["kept"]

        def run_loop() -> float:
            arguments = model, args.data, Path(directory) / "loop.jsonl", args.max_perplexity
            return float(run_command([sys.executable, "-m", "benchmarks.peers.kenlm_loop", *arguments])[0])

        runs = {"lmppl": partial(run_lmppl, 1), "two cores": partial(run_lmppl, 2), "loop": run_loop}
        seconds, kept = time_interleaved(runs, args.rounds)
    for name, cores in (("lmppl", "one core"), ("two cores", "two cores")):
        print_row(
            f"filtering {args.data.stat().st_size / 1e6:.0f} MB with {model.name}, {cores}",
            "kenlm loop",
            f"{seconds['loop']:.3g}",
            f"{seconds[name]:.3g}",
            f"{seconds['loop'] / seconds[name]:.2f}x",
            f"{abs(kept[name] - kept['loop']):.0f} of {kept['loop']:,.0f} kept",
        )


def _compare_loading(model: Path, rounds: int) -> None:
    megabytes: dict[str, float] = {}

    def load_model(name: str) -> float:
        output, megabytes[name] = run_command([sys.executable, "-c", _LOAD_SCRIPTS[name], model])
        return float(output)

    peers = {"kenlm": partial(load_model, "kenlm")}
    compare_times(f"loading {model.name}, whole process", partial(load_model, "lmppl"), peers, rounds)
    peer_megabytes = megabytes["kenlm"] - run_command([sys.executable, "-c", _LOAD_SCRIPTS["kenlm"]])[1]
    for baseline, script in (("the interpreter's", ""), ("that with Numba loaded", _LOAD_NUMBA)):
        added = megabytes["lmppl"] - run_command([sys.executable, "-c", _LOAD_SCRIPTS["lmppl"] + script])[1]
        cells = f"{peer_megabytes:.0f}", f"{added:.0f}", f"{peer_megabytes / added:.2f}x"
        print_row(f"peak MB above {baseline}", "kenlm", *cells, "")
