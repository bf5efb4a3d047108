"""Time and peak memory of indexed token files beside a flat .bin of the same ids, with `uniform` as the model."""

import argparse
import json
import statistics
import struct
from pathlib import Path

import numpy as np

from benchmarks.timing import measure_seconds, print_row, run_lmppl_command
from lmppl.data.documents import Document, TextSegment
from lmppl.tokenization.huggingface import HuggingFaceTokenizer

HEADER = ("format", "MB", "documents", "seconds", "time over flat", "peak memory, MB")
TOKENIZER = "openai-community/gpt2"
ID_BYTES = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, required=True, help="its ids are repeated to each size")
    parser.add_argument("--directory", type=Path, required=True, help="for the files, which are reused")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--document-tokens", type=int, default=700, help="the mean of a log-normal length")
    parser.add_argument(
        "--formats", nargs="+", default=["megatron"], choices=["megatron", "datatrove", "eos"]
    )


def run(args: argparse.Namespace) -> None:
    for megabytes in args.megabytes:
        directory = args.directory / f"{megabytes}-{args.document_tokens}"
        if not (directory / "flat.bin").exists():
            write_files(directory, args.text, megabytes * 10**6 // ID_BYTES, args.document_tokens)
        inputs = {
            "flat": [directory / "flat.bin", "--id-dtype", "uint16"],
            "megatron": [directory / "indexed.bin"],
            "datatrove": [directory / "indexed.ds"],
            "eos": [directory / "flat.bin", "--id-dtype", "uint16", "--split-at-eos"],
        }
        runs: dict[str, list[tuple[float, int, float]]] = {name: [] for name in ["flat", *args.formats]}
        for name in [*runs] * args.rounds:
            runs[name].append(measure_scoring(inputs[name]))
        seconds = {name: statistics.median(run[0] for run in runs[name]) for name in runs}
        for name, ((_, document_count, peak_megabytes), *_) in runs.items():
            ratio = seconds[name] / seconds["flat"]
            cells = f"{document_count:,}", f"{seconds[name]:.1f}", f"{ratio:.2f}", f"{peak_megabytes:,.0f}"
            print_row(name, f"{megabytes:,}", *cells)


def measure_scoring(arguments: list[object]) -> tuple[float, int, float]:
    """Return the seconds, the document count and the peak memory in MB."""
    outputs: list = []
    command = "score", "-m", "uniform", "--tokenizer", TOKENIZER, "--json", *arguments
    seconds = measure_seconds(lambda: outputs.extend(run_lmppl_command(*command)))
    return seconds, json.loads(outputs[0])["results"][0]["documents"], outputs[1]


def write_files(directory: Path, text: Path, token_count: int, mean_length: int) -> None:
    """Write one file of ids, and hard-link it under the names of the two indexes."""
    tokenizer = HuggingFaceTokenizer.load(TOKENIZER)
    source_ids = tokenizer.encode([TextSegment(Document(""), text.read_text("utf-8"))]).ids
    ids = np.resize(source_ids.astype("<u2"), token_count)
    lengths = np.random.default_rng(0).lognormal(np.log(mean_length) - 0.5, 1, 2 * token_count // mean_length)
    ends = np.cumsum(2 + lengths.astype(np.int64))
    ends = np.append(ends[ends < token_count], token_count)
    while (is_inside_char := tokenizer.token_bytes.starts_inside_char[ids[ends[:-1]]]).any():
        ends[:-1] -= is_inside_char  # a real document begins with a complete character
    ends = np.unique(ends)
    ids[ends - 1] = tokenizer.eos_id
    starts = np.append(0, ends[:-1])
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "indexed.idx").open("wb") as index:
        index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(ends), len(ends) + 1))
        for table in ((ends - starts).astype("<i4"), starts * ID_BYTES, np.arange(len(ends) + 1)):
            table.tofile(index)
    ends.astype("<u8").tofile(directory / "indexed.ds.index")
    ids.tofile(directory / "indexed.bin")
    for name in ("indexed.ds", "flat.bin"):
        (directory / name).hardlink_to(directory / "indexed.bin")
