"""Write a report file from output directories."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from lmppl.errors import InputError
from lmppl.metrics.comparison import add_comparisons
from lmppl.metrics.regression_gate import check_regressions
from lmppl.metrics.result import Result
from lmppl.reporting import export, summary, text_table
from lmppl.storage.stored_result import StoredResult, read_keys, write_text
from lmppl.utils.output_paths import SUMMARY_FILENAME, check_output

# These identify an existing report, which may be replaced without --overwrite.
REPORT_HEADER_PATTERNS = {
    ".html": rb"(?s)<!doctype html>.*<title>lmppl report</title>",
    ".md": rb"\*\*.*: [a-z -]+\*\*\r?\n\r?\n\| model \| (perplexity|accuracy) \|",
    ".csv": rb"\xef\xbb\xbfmodel,data,.*,signature\r?\n",
}


def write_report(directories: Sequence[Path], path: Path, overwrite: bool) -> None:
    """Write the HTML report, or the summary as Markdown or CSV, according to the extension of `path`."""
    if path.suffix.lower() not in REPORT_HEADER_PATTERNS:
        raise InputError(
            f"Output {path.name} has an unsupported extension. Use one of {', '.join(REPORT_HEADER_PATTERNS)}."
        )
    stored = load_stored_results(directories)
    check_output(path, (), _is_report, overwrite)
    results = [entry.result for entry in stored]
    if path.suffix.lower() == ".html":
        from lmppl.reporting.html_report import render_report

        text = render_report(stored)
    elif path.suffix.lower() == ".md":
        text = text_table.as_markdown(summary.build_summary_tables(results))
    else:
        buffer = io.StringIO()
        buffer.write("\ufeff")  # without the byte-order mark, Excel misreads UTF-8
        export.CsvWriter(buffer)(export.flatten_results(results))
        text = buffer.getvalue().removesuffix("\n")
    write_text(path, text)


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(REPORT_HEADER_PATTERNS[path.suffix.lower()], file.read(4096)))


def load_stored_results(directories: Sequence[Path]) -> list[StoredResult]:
    """Load each distinct result once, and compare the results across `directories`."""
    return _compare_stored_results(
        list({entry.key: entry for entry in _read_directories(directories)}.values())
    )


def check_stored_regressions(directories: Sequence[Path]) -> None:
    """Apply `fail_if_worse`. A result in two directories counts twice, so that an unchanged model passes."""
    check_regressions([entry.result for entry in _compare_stored_results(_read_directories(directories))])


def _read_directories(directories: Sequence[Path]) -> list[StoredResult]:
    directories = [
        directory.parent if directory.name == SUMMARY_FILENAME else directory for directory in directories
    ]
    stored = [StoredResult.read(directory, key) for directory in directories for key in read_keys(directory)]
    if not stored:
        raise InputError("The output directories contain no results. Run the job first.")
    return stored


def _compare_stored_results(stored: Sequence[StoredResult]) -> list[StoredResult]:
    results = add_comparisons(list(_disambiguate_corpus_names(list(_unify_corpus_names(stored)))))
    return [replace(entry, result=result) for entry, result in zip(stored, results, strict=True)]


def _unify_corpus_names(stored: Sequence[StoredResult]) -> Iterator[StoredResult]:
    """Rename a corpus whose text an earlier directory has under another name, such as `data` and `./data/`."""
    names_by_text: dict[str, set[str]] = {}
    for _, group in groupby(stored, lambda entry: entry.directory):
        entries = list(group)
        used_names = {entry.result.data for entry in entries}
        for index, entry in enumerate(entries):
            earlier_names = names_by_text.get(entry.result.resolved["data"], set())
            if len(earlier_names) == 1 and not earlier_names & used_names:
                entries[index] = replace(entry, result=replace(entry.result, data=min(earlier_names)))
        for entry in entries:
            names_by_text.setdefault(entry.result.resolved["data"], set()).add(entry.result.data)
        yield from entries


def _disambiguate_corpus_names(stored: Sequence[StoredResult]) -> Iterator[Result]:
    """Number distinct corpora that share a name. Results share a corpus if their files or their text match."""
    corpora: dict[str, list[set[str]]] = {}
    for entry in stored:
        identifiers = {entry.metadata.get("corpus") or str(entry.directory), entry.result.resolved["data"]}
        same_name_corpora = corpora.setdefault(entry.result.data, [])
        matches = (index for index, other in enumerate(same_name_corpora) if other & identifiers)
        index = next(matches, len(same_name_corpora))
        if index == len(same_name_corpora):
            same_name_corpora.append(set())
        same_name_corpora[index] |= identifiers
        yield replace(entry.result, data=entry.result.data + f" ({index + 1})" * bool(index))
