"""KenLM's module, and its programs `lmplz` and `query`, which must be on the PATH."""

import json
import re
import subprocess
from pathlib import Path

from benchmarks.timing import Job, Run


def count_ngrams(arpa: Path) -> float:
    with arpa.open("rb") as file:
        return sum(map(int, re.findall(rb"^ngram \d+=(\d+)", file.read(2000), re.MULTILINE)))


def create_write_run(job: Job, megabytes: int) -> Run:
    """`lmplz` is fastest with just enough memory, so that takes the place of a batch size."""
    train, arpa = Path(job["train"]), Path(job["train"]).with_suffix(".arpa")
    options = ["-o", job["model"].removeprefix("ngram:"), "-S", f"{megabytes}M", "-T", arpa.parent]

    def run() -> float:
        files = ["--text", train, "--arpa", arpa]
        subprocess.run(["lmplz", *options, "--discount_fallback", *files], check=True, capture_output=True)
        return count_ngrams(arpa)

    return run


def create_query_run(job: Job, batch: int) -> Run:
    def run() -> float:
        with Path(job["data"]).open("rb") as text:
            process = subprocess.run(
                ["query", "-v", "summary", job["model"]], stdin=text, check=True, capture_output=True
            )
        return float(process.stdout.split()[3])  # Perplexity including OOVs: 141.18

    return run


def create_selection_run(job: Job, batch: int) -> Run:
    """Keep the records of lowest perplexity, by sorting all of them in memory. Return their count."""
    import kenlm

    config = kenlm.Config()
    config.show_progress, config.arpa_complain = False, kenlm.ARPALoadComplain.NONE

    def run() -> float:
        model, data = kenlm.Model(job["model"], config), Path(job["data"])
        records = list(map(json.loads, data.read_text("utf-8").splitlines()))
        for record in records:
            record["perplexity"] = model.perplexity(record["text"])
        kept = sorted(records, key=lambda record: record["perplexity"])[: int(job["lowest"] * len(records))]
        data.with_name("kept.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in kept))
        return len(kept)

    return run


def create_fit_run(job: Job, megabytes: int) -> Run:
    steps = (
        create_write_run(job, megabytes),
        create_query_run(job | {"model": Path(job["train"]).with_suffix(".arpa")}, 1),
    )
    return lambda: [step() for step in steps][-1]
