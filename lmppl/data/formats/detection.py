"""Format detection by file extension, and a check against reading records as plain text."""

import re
from pathlib import Path

from lmppl.config.settings import DataSettings, FileFormat
from lmppl.errors import InputError
from lmppl.utils.file_io import get_extension

FORMAT_BY_EXTENSION: dict[str, FileFormat] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".ldac": "ldac",
    ".npy": "npy",
    ".bin": "bin",
    ".ds": "bin",
    ".wet": "wet",
    ".warc": "wet",
}
TEXT_EXTENSIONS = (".txt", ".raw", ".tokens")

_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_WARC = re.compile(r"WARC/\d\.\d+\n[\w-]+:")
_COLUMN = r'"?(?:[A-Za-z_][\w.-]*+)?+"?+'
# Column names without spaces, followed by a line that contains the same delimiter.
_HEADER = re.compile(
    rf"(?=[^\n]*[A-Za-z]){_COLUMN}([,;\t]){_COLUMN}(?:\1{_COLUMN})*+(?<![,;\t])\n[^\n]*\1", re.ASCII
)


def detect_format(name: str | Path, settings: DataSettings) -> FileFormat:
    return settings.format or FORMAT_BY_EXTENSION.get(
        get_extension(name), "bin" if settings.id_dtype else "text"
    )


def check_plain_text(head: str, name: str) -> None:
    """Raise if `head` looks like JSON, a table or WARC. Scoring their markup would give a wrong perplexity."""
    if _WARC.match(head):
        raise InputError(f"{name} looks like WARC. Add --format wet to read its pages, or --format text.")
    if _JSON.match(head) and get_extension(name) not in TEXT_EXTENSIONS:
        raise InputError(f"{name} looks like JSON. Add --format json to read its records, or --format text.")
    if header := _HEADER.match(head):  # Excel saves a table with tabs as .txt
        file_format = "tsv" if header[1] == "\t" else "csv"
        raise InputError(
            f"{name} looks like a table. Add --format {file_format} to read its records, or --format text."
        )
