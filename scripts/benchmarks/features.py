"""Every feature beside its peer, from Python and as a whole command, on a small input and a large one."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.feature_cases import LARGE, FeatureCase, FeatureCases
from benchmarks.timing import (
    Run,
    check_agreement,
    find_fastest,
    print_row,
    run_command,
    run_lmppl_command,
    time_interleaved,
)

HEADER = (
    "feature",
    "input",
    "peer",
    "Python, s",
    "ratio",
    "command, s",
    "ratio",
    "MB",
    "peer's MB",
    "differ by",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, required=True, help="a long text")
    parser.add_argument("--sentences", type=Path, required=True, help="about a thousand, one a line")
    parser.add_argument("--chats", type=Path, help="JSON Lines of conversations")
    parser.add_argument("--gguf", type=Path, help="a GGUF file of a small model")
    parser.add_argument("--words", type=Path, help="text for n-gram models; needs KenLM's lmplz and query")
    parser.add_argument("--counts", type=Path, help="an LDA-C file")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="the features whose names contain these words"
    )


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory:
        for name, create_case in FeatureCases(args, Path(directory)).iter_features():
            if any(word in name for word in args.only):
                small = create_case(1)
                _measure_case(name, small, _select_batch_size(small), args.rounds)
                batch = (
                    _select_batch_size(create_case(LARGE // 4))
                    if small.peer and len(small.peer.batches) > 1
                    else None
                )
                _measure_case("", create_case(LARGE), batch, max(1, args.rounds // 2))


def _select_batch_size(work: FeatureCase) -> int | None:
    peer = work.peer
    return peer and find_fastest(lambda batch: peer.load(work.job, batch), peer.batches)


def _measure_case(name: str, work: FeatureCase, batch: int | None, rounds: int) -> None:
    peer, peaks, loaded = work.peer, {}, work.load()

    def run_in_python() -> float:
        work.prepare()
        return loaded()

    def run_lmppl() -> float:
        work.prepare()
        output, peaks["lmppl"] = run_lmppl_command(*work.command)
        return work.parse_output(output)

    def run_peer() -> float:
        arguments = peer.load.__module__, peer.load.__name__, batch, json.dumps(work.job)
        output, peaks["peer"] = run_command([sys.executable, "-m", "benchmarks.peers", *arguments])
        return float(output)

    runs: dict[str, Run] = {"python": run_in_python, "command": run_lmppl}
    if peer:
        batch = batch or peer.batches[0]
        runs |= {"peer python": peer.load(work.job, batch), "peer command": run_peer}
    if work.command is None:
        runs = {side: run for side, run in runs.items() if "command" not in side}
    if name:  # the first call imports
        run_in_python()
    seconds, values = time_interleaved(runs, rounds)
    relative_error = max(
        check_agreement(work.description, values["python"], v, peer.tolerance if peer else 0)
        for v in values.values()
    )
    cells = [
        name,
        work.description,
        f"{peer.name}, batch {batch}" if peer and len(peer.batches) > 1 else peer and peer.name,
    ]
    for interface in ("python", "command"):
        lmppl_seconds, peer_seconds = seconds.get(interface), seconds.get(f"peer {interface}")
        cells += (
            lmppl_seconds and f"{lmppl_seconds:.3g}",
            peer_seconds and f"{peer_seconds / lmppl_seconds:.2f}x",
        )
    cells += [side in peaks and f"{peaks[side]:,.0f}" for side in ("lmppl", "peer")]
    cells.append(peer and f"{relative_error:.0e}")
    print_row(*(cell or "" for cell in cells))
