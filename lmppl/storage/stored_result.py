"""Read and write the result files of an output directory, which docs/jobs.md describes."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np

from lmppl.errors import InputError
from lmppl.metrics.confidence_intervals import SAMPLED_FIELDS, BootstrapSample
from lmppl.metrics.result import COMPARISON_FIELDS, UNSERIALIZED_FIELDS, Result
from lmppl.metrics.statistics import SufficientStats
from lmppl.metrics.tables import Row, replace_non_finite
from lmppl.utils.file_io import open_atomic_writer
from lmppl.utils.output_paths import DETAILS_DIRECTORY, SUMMARY_FILENAME

FORMAT_VERSION = 2  # version 1 had no shards, and uses the same reader
INPUT_KEY_COLUMN = "input_key"  # stores a record's field `key`, because that column has the evaluation's key
KEY_GLOB = "[0-9a-f]" * 16  # also a regular expression


@dataclass
class StoredResult:
    """Hold a finished evaluation. Its file in `details/` is written last, as the completion marker."""

    directory: Path
    key: str
    result: Result
    metadata: Row  # the hashes of its inputs, the libraries' versions, and the paths of its row files
    passages: dict[str, list[Row]]  # the "most" and the "least" surprising
    columns: list[str]  # of the rows that the `per` setting requested

    def get_rows_path(self, per: str) -> Path:
        return get_rows_path(self.directory, self.key, per)

    def to_summary_entry(self) -> Row:
        return self.result.to_dict() | {"key": self.key} | self.metadata

    def write(self) -> None:
        excluded_fields = (*UNSERIALIZED_FIELDS, *COMPARISON_FIELDS)
        details = {
            "format_version": FORMAT_VERSION,
            "result": {
                name: value for name, value in vars(self.result).items() if name not in excluded_fields
            },
            "sample": _serialize_sample(self.result.sample),
            "group_samples": [_serialize_sample(sample) for sample in self.result.group_samples or ()]
            or None,
            "about": self.metadata,
            "passages": self.passages,
            "columns": self.columns,
        }
        # An object, unlike a string, cannot be confused with a user's text.
        details = replace_non_finite(details, lambda number: {"float": str(number)})
        write_text(get_details_path(self.directory, self.key), json.dumps(details, default=str))

    @classmethod
    def read(cls, directory: Path, key: str) -> Self:
        path = get_details_path(directory, key)
        details = _read_json(path)
        try:
            field_names = {field.name for field in fields(Result)}
            values = {name: value for name, value in details["result"].items() if name in field_names}
            values |= {
                name: tuple(value) for name, value in values.items() if name.endswith("_interval") and value
            }
            groups = details.get("group_samples")
            result = Result(
                **values,
                sample=_deserialize_sample(details["sample"]),
                group_samples=groups and list(map(_deserialize_sample, groups)),
            )
            return cls(directory, key, result, details["about"], details["passages"], details["columns"])
        except (KeyError, TypeError, ValueError, AttributeError):
            raise _create_corruption_error(path) from None


def _serialize_sample(sample: BootstrapSample) -> Row:
    units = {"documents": sample.documents, "blocks": sample.blocks}
    columns = {
        unit: {name: np.asarray(getattr(stats, name)).tolist() for name in SAMPLED_FIELDS}
        for unit, stats in units.items()
    }
    return {"block_bytes": sample.block_bytes, **columns}


def _deserialize_sample(serialized: Row) -> BootstrapSample:
    documents, blocks = (
        SufficientStats(
            **{name: np.array(values, float) for name, values in serialized[unit].items() if values != 0}
        )
        for unit in ("documents", "blocks")
    )
    return BootstrapSample(documents, blocks, serialized["block_bytes"])


def get_details_path(directory: Path, key: str) -> Path:
    return directory / DETAILS_DIRECTORY / f"{key}.json"


def get_rows_path(directory: Path, key: str, per: str) -> Path:
    return directory / f"{per}s" / f"{key}.parquet"


def read_keys(directory: Path) -> list[str]:
    """Return the result keys in the summary of `directory`, in order."""
    try:
        keys = [entry["key"] for entry in _read_json(directory / SUMMARY_FILENAME)["results"]]
        if all(key.isalnum() for key in keys):
            return keys
    except (KeyError, TypeError, AttributeError):
        pass
    raise _create_corruption_error(directory / SUMMARY_FILENAME)


def write_text(path: Path, text: str) -> None:
    with open_atomic_writer(path) as file:
        file.write(f"{text}\n".encode())


def _read_json(path: Path) -> Row:
    try:
        content = json.loads(
            path.read_bytes(),
            object_hook=lambda entry: float(entry["float"]) if list(entry) == ["float"] else entry,
        )
        version = content["format_version"]
        if version <= FORMAT_VERSION:
            return content
    except FileNotFoundError:
        raise InputError(
            f"{path} does not exist. Pass a directory written by `-o` or a job's `output`."
        ) from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise _create_corruption_error(path) from None
    raise InputError(f"{path} has format version {version}, from a later lmppl. Upgrade to read it.")


def check_summary(directory: Path) -> None:
    """Reject a summary written by another program or a later version. Accept a truncated one, which is rewritten."""
    path, expected_prefix = directory / SUMMARY_FILENAME, b'{\n  "format_version": '
    try:
        if path.exists():
            read_keys(directory)
    except CorruptFileError:
        with path.open("rb") as file:
            prefix = file.read(len(expected_prefix)).rstrip(b"\0")
        if not (expected_prefix.startswith(prefix) and (directory / DETAILS_DIRECTORY).is_dir()):
            raise InputError(
                f"{path} was not written by lmppl. Move it, or use another output directory."
            ) from None


class CorruptFileError(InputError):
    """Signal an unreadable stored file. A run regenerates the file, and a report fails."""


def _create_corruption_error(path: Path) -> CorruptFileError:
    return CorruptFileError(
        f"{path} is corrupt, or was not written by lmppl. Rerun its job to regenerate it."
    )
