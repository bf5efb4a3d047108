"""A corpus is any source of documents. Its constructor locates the data, and `CorpusReader` reads it."""

import copy
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from lmppl.config.settings import CHOICE_SETTINGS, CONTEXT_SETTINGS, DataSettings, SettingError, Settings
from lmppl.data.formats.bag_of_words import CountMatrixRows, is_count_matrix
from lmppl.data.formats.detection import detect_format
from lmppl.data.formats.token_ids import ArrayRecords, as_integer_array
from lmppl.data.sources.filesystem import STDIN, DataFile
from lmppl.data.sources.hf_datasets import choose_split, is_hub_dataset, is_saved_dataset, open_dataset
from lmppl.data.sources.sidecars import attach_sidecars, list_with_sidecars, resolve_megatron_prefix
from lmppl.data.sources.splits import select_files
from lmppl.errors import InputError, redact_credentials
from lmppl.utils.hashing import hash_files, hash_values
from lmppl.utils.host import map_in_threads

DataSource = str | os.PathLike[str] | Iterable[Any]


class PathList(tuple[str, ...]):
    """File names that form one corpus. A plain list of strings is interpreted as texts instead."""


class TextList(list[str]):
    """Texts that are scored even if they equal file names."""


def get_file_version(file: DataFile) -> str | None:
    return hash_files([Path(file.location or "")]) if file.is_local else file.version


class Corpus:
    """Documents from files, stdin, a dataset or an iterable."""

    def __init__(
        self,
        data: DataSource,
        settings: DataSettings,
        name: str | None = None,
        implied_split: str | None = None,
    ) -> None:
        """Locate `data`. Training data has an `implied_split`, which applies only if the data has splits."""
        self.settings, self.is_training = settings, implied_split is not None
        self.requested_fields: Sequence[str] = ()
        self.files: list[DataFile] = []
        self.records: Any = None  # an iterable, if the data is not in files
        self.ignored_files: list[str] = []  # files in a directory that are not read
        self.split: str | None = None  # the split that selected the data
        self._spool: tempfile.TemporaryDirectory[str] | None = None
        names = _get_source_names(data)
        labels = ("stdin" if source_name == "-" else redact_credentials(source_name) for source_name in names)
        self.name = name or " ".join(labels) or "texts"
        settings = settings.model_copy(update={"split": implied_split}) if implied_split else settings
        if not names:
            self.records, self.split = _to_records(data, settings), settings.split
        elif len(names) == 1 and (is_hub_dataset(names[0]) or is_saved_dataset(names[0])):
            self.records, self.split = open_dataset(names[0], settings), settings.split
        else:
            for source_name in names:
                self._add_files(source_name, settings)

    def _add_files(self, name: str, settings: DataSettings) -> None:
        if name == "-":
            self.files.append(STDIN)
            return
        selection = select_files(resolve_megatron_prefix(name), settings, self.is_training)
        data_files = attach_sidecars(selection.files)
        self.files += data_files
        read_paths = {file.relative_path for file in list_with_sidecars(data_files)}
        listed_paths = [*selection.ignored_files, *(file.relative_path for file in selection.files)]
        self.ignored_files += [path for path in listed_paths if path not in read_paths]
        self.split = self.split or selection.split

    @classmethod
    def from_training_settings(cls, settings: Settings) -> Self:
        """Open the data of `--train`, selecting the `train` split if it has splits."""
        return cls(settings.train, settings.get_group(DataSettings), implied_split="train")

    def as_training_corpus(self, settings: Settings) -> Self:
        """Return a view with the data settings of `settings`, without context or, for plain text, fields."""
        is_text_list = isinstance(self.records, list | tuple) and all(
            isinstance(record, str) for record in self.records[:1]
        )
        is_plain_text = is_text_list or (
            self.files and all(detect_format(file.name, settings) == "text" for file in self.files)
        )
        unset = [*CONTEXT_SETTINGS, *CHOICE_SETTINGS, "limit", *["column", "join_by"] * bool(is_plain_text)]
        return self.with_settings(
            settings.get_group(DataSettings).model_copy(update=dict.fromkeys(unset) | {"skip_bad": False})
        )

    def with_settings(self, settings: DataSettings, requested_fields: Sequence[str] = ()) -> Self:
        """Return a view of the same data with other settings, whose documents retain `requested_fields`."""
        view = self._create_view()
        view.settings, view.requested_fields = settings, requested_fields
        return view

    def with_name(self, name: str) -> Self:
        """Return a view of the same data that results and messages call `name`."""
        view = self._create_view()
        view.name = name
        return view

    def with_limit(self, limit: int, file_count: int) -> Self:
        """Return a view of the first `limit` documents, which are in the first `file_count` files."""
        view = self._create_view()
        view.settings, view.files = self.settings.model_copy(update={"limit": limit}), self.files[:file_count]
        return view

    def _create_view(self) -> Self:
        view = copy.copy(self)
        view._spool = self._spool  # `copy` drops it through `__getstate__`
        return view

    def as_evaluation_corpus(self, settings: Settings) -> Self:
        """Validate the context settings, and return the view that an evaluation reads."""
        if settings.context_column is not None and settings.context_template is not None:
            raise SettingError("context_template", "Choose one of --context-column and --context-template.")
        if settings.separator is not None and not (settings.has_context or settings.choices):
            raise SettingError("separator", "--separator requires a context. Between documents, use --join.")
        return self.with_settings(
            settings.get_group(DataSettings), (*settings.keep, *filter(None, [settings.group_by]))
        )

    def __getstate__(self) -> dict[str, Any]:
        """Omit the spool directory: a worker reads its files, but must not delete them."""
        return vars(self) | {"_spool": None}

    def create_no_text_error(self) -> InputError:
        return InputError(f"{self.name} has no text to score. Check the data, and --column.")

    def compute_hash(self, version: Callable[[DataFile], str | None] = get_file_version) -> str | None:
        """Hash the stored data and the file extensions, which determine the formats.

        Return None if the data can be read only once, or if its server reports no version.
        """
        if not self.is_rereadable or (self.records is not None and not isinstance(self.records, Sized)):
            return None  # that includes a streamed dataset
        if self.records is not None:
            return hash_values(self.records)  # type: ignore[arg-type]
        files = list_with_sidecars(self.files)
        versions = list(map_in_threads(version, files))
        suffixes = [Path(file.name).suffixes[-2:] for file in files]
        return hash_values([versions, suffixes]) if all(versions) else None

    @property
    def is_rereadable(self) -> bool:
        """Return True if the data can be read more than once."""
        return not isinstance(self.records, Iterator) and all(file.is_rereadable for file in self.files)

    def materialize(self) -> None:
        """Make the data rereadable: spool a pipe to a temporary file, or collect an iterator into a list."""
        if isinstance(self.records, Iterator):
            self.records = list(self.records)
        elif not self.is_rereadable:
            self._spool = tempfile.TemporaryDirectory(prefix="lmppl-")  # removed with the corpus, or at exit
            self.files = [
                _spool_file(file, Path(self._spool.name, str(index))) for index, file in enumerate(self.files)
            ]


def _spool_file(file: DataFile, path: Path) -> DataFile:
    if file.is_rereadable:
        return file
    with file.open() as stream, path.open("wb") as spool:
        shutil.copyfileobj(stream, spool)
    return replace(file, location=str(path), size=path.stat().st_size)


def _get_source_names(data: DataSource) -> list[str]:
    """Return the file or dataset names in `data`, or [] if it is in-memory data."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    are_paths = isinstance(data, list | tuple) and all(isinstance(item, os.PathLike) for item in data)
    return list(map(os.fspath, data)) if are_paths or isinstance(data, PathList) else []


def _to_records(data: Any, settings: DataSettings) -> Iterable[Any]:
    if is_count_matrix(data):
        return CountMatrixRows(data)
    if (array := as_integer_array(data)) is not None:
        return ArrayRecords(array)
    if hasattr(data, "column_names"):  # datasets and pyarrow
        if hasattr(data, "to_pylist"):
            return data.to_pylist()
        return choose_split(data, "The dataset", settings.split)
    if hasattr(data, "columns"):  # pandas and polars iterate over their columns
        return data.to_dicts() if hasattr(data, "to_dicts") else data.to_dict("records")
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise InputError(
            f"Can't score a {type(data).__name__}. Pass a list of strings or records, a dataset, or a path."
        )
    if type(data) in (list, tuple) and data and all(map(_is_file_name, data)):
        raise InputError(
            f"A list of strings is scored as text, but these name files, such as {next(iter(data))!r}. "
            "To read the files, pass pathlib.Path objects or a glob. To score their names, pass {'text': name} records."
        )
    return data


def _is_file_name(item: Any) -> bool:
    return isinstance(item, str) and bool(os.path.splitext(item)[1]) and os.path.isfile(item)
