"""Selection of a directory's data files by subset and split.

The rules follow `datasets.data_files`, which is not used because importing it takes 1 s, three times a small
baseline's whole command, and because a directory must be readable without `datasets` installed.
"""

import fnmatch
import re
from dataclasses import dataclass, field
from typing import Any

from lmppl.config.settings import DataSettings
from lmppl.data.formats.detection import FORMAT_BY_EXTENSION, TEXT_EXTENSIONS
from lmppl.data.sources.filesystem import DataFile, list_files
from lmppl.data.sources.manifest import split_filter_outputs
from lmppl.data.sources.sidecars import exclude_sidecars
from lmppl.errors import InputError, format_names
from lmppl.utils.file_io import get_extension, open_bytes
from lmppl.utils.text_decoding import read_blocks

Splits = dict[str, list[DataFile]]

_METADATA_FILE = re.compile(
    r"(^|/)(_|(readme|licen[sc]e|citation|copying)(\.(md|txt|rst|cff))?$"
    r"|(dataset_infos?|dataset_dict|config|metadata)\.json$)",
    re.IGNORECASE,
)
_SPLIT_ALIASES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLIT_BY_ALIAS = {alias: split for split, aliases in _SPLIT_ALIASES.items() for alias in aliases}
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")


@dataclass
class FileSelection:
    files: list[DataFile]
    ignored_files: list[str] = field(default_factory=list)
    split: str | None = None  # the split that selected the files


def select_files(name: str, settings: DataSettings, is_training: bool = False) -> FileSelection:
    """Select the data files of a path, glob or directory. If `is_training`, a split need not exist."""
    listed_files, is_directory = list_files(name)
    all_files, filter_outputs = split_filter_outputs(listed_files)
    if not all_files:
        raise InputError(
            f"{name} contains only the output of `lmppl filter`. Name that subdirectory to read it."
        )
    if not is_directory and (is_training or len(all_files) == 1 or not settings.split):
        return FileSelection(all_files)
    data = [file for file in all_files if not (is_directory and _METADATA_FILE.search(file.relative_path))]
    data = exclude_sidecars(data)
    if not data:
        raise InputError(
            f"The directory {name} contains no data, only {all_files[0].name}. Name a file to score it."
        )
    data, splits = _select_by_card(all_files, data, name, settings.subset) if is_directory else (data, {})
    has_records = any(get_extension(file.name) in FORMAT_BY_EXTENSION for file in data)
    splits = splits or _group_by_split([file for file in data if _is_data(file) or not has_records])
    # In a directory of plain texts, a name such as "the train.txt" does not define a split.
    if not has_records and (is_training or not settings.split) and sum(map(len, splits.values())) < len(data):
        splits = {}
    split = settings.split
    # Files with no split in their names are the training split.
    if split and (splits or not (is_training or split == "train")):
        data = _get_split_files(splits, split, name, is_training)
    elif len(splits) > 1:
        raise InputError(f"{name} has several splits. Choose one with --split: {', '.join(splits)}.")
    elif has_records and not settings.format and (others := [file for file in data if not _is_data(file)]):
        raise _create_mixed_directory_error(name, data, others)
    selected = set(data)
    ignored_files = [file.relative_path for file in (*all_files, *filter_outputs) if file not in selected]
    return FileSelection(data, ignored_files, split if splits else None)


def _create_mixed_directory_error(name: str, files: list[DataFile], others: list[DataFile]) -> InputError:
    listed = format_names([file.relative_path for file in others])
    extensions = sorted({get_extension(file.name) for file in files} & FORMAT_BY_EXTENSION.keys())
    globs = " ".join(f"'{name.rstrip('/')}/**/*{extension}*'" for extension in extensions)
    return InputError(
        f"{name} contains records, and also {listed}. Move those out, or name the data: {globs}"
    )


def _is_data(file: DataFile) -> bool:
    return get_extension(file.name) in (*FORMAT_BY_EXTENSION, *TEXT_EXTENSIONS, "")


def _get_split_files(splits: Splits, split: str, name: str, is_training: bool) -> list[DataFile]:
    if files := splits.get(split) or splits.get(_SPLIT_BY_ALIAS.get(split, "")):
        return files
    choices = f"Choose with --split: {', '.join(splits)}." if splits else "Drop --split to read them all."
    remedy = "Name the files to fit on." if is_training else choices
    raise InputError(f"No file of {name} is named for the split {split!r}. {remedy}")


def _group_by_split(files: list[DataFile]) -> Splits:
    """Group files by the split in their directory or file name. A numbered shard can name any split."""
    splits: Splits = {}
    for file in files:
        *directories, name = file.relative_path.split("/")
        words = re.split(r"[-._ 0-9]+", " ".join([*directories, name]).lower())
        split = next((_SPLIT_BY_ALIAS[word] for word in words if word in _SPLIT_BY_ALIAS), None)
        if (shard := _SHARD.match(name)) and not _SPLIT_BY_ALIAS.keys() & set(directories):
            split = _SPLIT_BY_ALIAS.get(shard[1], shard[1])
        if split:
            splits.setdefault(split, []).append(file)
    return splits


def _select_by_card(
    all_files: list[DataFile], data: list[DataFile], name: str, subset: str | None
) -> tuple[list[DataFile], Splits]:
    """Return the subset's files and the splits in the README. Without `configs`, a subset is a subdirectory."""
    card = next((file for file in all_files if file.relative_path == "README.md"), None)
    splits: Splits = {}
    try:
        configs = (
            {str(entry.get("config_name", "default")): entry for entry in _read_configs(card)} if card else {}
        )
        if configs:
            config = _choose_config(configs, subset, name)
            entries, directory = _as_list(config.get("data_files") or "**"), str(config.get("data_dir") or "")
            if isinstance(entries[0], dict):
                splits = {
                    str(entry["split"]): _filter_by_patterns(data, directory, _as_list(entry["path"]))
                    for entry in entries
                }
                entries = [path for entry in entries for path in _as_list(entry["path"])]
            data = _filter_by_patterns(data, directory, entries)
        elif subset:
            data = [file for file in data if subset in file.relative_path.split("/")[:-1]]
    except (KeyError, TypeError, AttributeError):
        raise InputError(
            f"The README of {name} has invalid `configs`. Name the data with a glob in quotes."
        ) from None
    if not data:
        raise InputError(
            f"{name} has no file of the subset {subset or 'default'!r}. Check --subset, or name a glob."
        )
    return data, {split: files for split, files in splits.items() if files}  # some may not be downloaded


def _choose_config(configs: dict[str, Any], subset: str | None, name: str) -> Any:
    defaults = [
        key
        for key, config in configs.items()
        if config.get("default") or key == "default" or len(configs) == 1
    ]
    if (selected := subset or next(iter(defaults), None)) not in configs:
        raise InputError(f"Choose a configuration of {name} with --subset: {', '.join(configs)}.")
    return configs[selected]


def _read_configs(card: DataFile) -> list[Any]:
    """Return `configs` from the YAML front matter of a dataset card."""
    with open_bytes(card.name, card.open()) as stream:
        header = re.match(
            r"\s*---\n(.*?)\n---", "".join(read_blocks(stream, card.name, strict=False)), re.DOTALL
        )
    if not header or "configs:" not in header[1]:
        return []
    import yaml

    try:
        return yaml.safe_load(header[1]).get("configs") or []
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise TypeError from error


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _filter_by_patterns(files: list[DataFile], directory: str, patterns: list[str]) -> list[DataFile]:
    full_patterns = [
        f"{directory.strip('/')}/{pattern}".lstrip("/").replace("**/", "*") for pattern in patterns
    ]
    return [
        file
        for file in files
        if any(fnmatch.fnmatchcase(file.relative_path, pattern) for pattern in full_patterns)
    ]
