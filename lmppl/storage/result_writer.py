"""Write the rows, skipped records and result of one evaluation to an output directory."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lmppl.metrics.result import Result
from lmppl.metrics.tables import ColumnTable, Row
from lmppl.storage.skipped_records import SkippedRecordWriter
from lmppl.storage.stored_result import INPUT_KEY_COLUMN, StoredResult, get_rows_path
from lmppl.utils.output_paths import SKIPPED_DIRECTORY
from lmppl.version import __version__

# Every documents file has these columns, even if null, so that a directory of them reads as one table.
_OPTIONAL_COLUMNS = ("unknown_share", "known_perplexity", "accuracy", "kl_divergence", "top1_agreement")
_LIBRARIES = ("numpy", "torch", "transformers", "tokenizers", "peft", "datasets", "sklearn")


class ResultWriter:
    def __init__(self, directory: Path, key: str, levels: Sequence[str], requested_level: str | None) -> None:
        """Open a Parquet file for each of `levels`. `requested_level` is the value of the `per` setting."""
        from lmppl.storage.parquet import ParquetRowWriter  # pyarrow is slow to import

        self.directory, self.key, self._requested_level = directory, key, requested_level
        self.skipped_writer = SkippedRecordWriter(directory / SKIPPED_DIRECTORY / f"{key}.jsonl")
        self._row_writers = {
            level: ParquetRowWriter(get_rows_path(directory, key, level)) for level in levels
        }
        self._columns: list[str] = []

    def add(self, tables: dict[str, ColumnTable], identifiers: ColumnTable) -> None:
        """Append one chunk's rows. `identifiers` holds extra columns for its document rows."""
        for level, table in tables.items():
            row_count = len(table["document"])
            if level == self._requested_level:
                self._columns = list(table)
            if level == "document":
                required = {name: column for name, column in table.items() if name not in _OPTIONAL_COLUMNS}
                optional = {name: table.get(name, np.full(row_count, np.nan)) for name in _OPTIONAL_COLUMNS}
                table = (
                    required
                    | optional
                    | {name: column for name, column in identifiers.items() if name not in table}
                )
            if "key" in table:
                table = table | {INPUT_KEY_COLUMN: table.get(INPUT_KEY_COLUMN, table["key"])}
            self._row_writers[level].add(table | {"key": [self.key] * row_count})

    def finish(self, result: Result, metadata: Row, passages: list[Row]) -> StoredResult:
        """Close the row files and write the result. `passages` is in ascending order of loss."""
        for writer in self._row_writers.values():
            writer.finish()
        self.skipped_writer.finish()
        files = {
            f"{level}s": writer.path.relative_to(self.directory).as_posix()
            for level, writer in self._row_writers.items()
        }
        metadata = {
            "revision": result.resolved.get("revision"),
            **metadata,
            "versions": _get_library_versions(),
            "files": files,
        }
        half = len(passages) // 2
        extremes = {"most": passages[half:][::-1], "least": passages[:half]}
        stored = StoredResult(self.directory, self.key, result, metadata, extremes, self._columns)
        stored.write()
        return stored


def _get_library_versions() -> dict[str, str]:
    """Return the versions of lmppl, Python and those `_LIBRARIES` that this process has imported."""
    modules = {name: sys.modules.get(name) for name in _LIBRARIES}
    versions = {name: str(module.__version__) for name, module in modules.items() if module}
    return {"lmppl": __version__, "python": sys.version.split()[0]} | versions
